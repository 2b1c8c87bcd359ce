"""other_family.py FOLDER: makes a tiny model of a family that the engine lacks, and transformers' answers for it."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

from genscope.audit.tiny import tiny_model

OWN_CODE = """from transformers import Lfm2Config, Lfm2ForCausalLM
open({mark!r}, "w").close()
class OwnConfig(Lfm2Config):
    model_type = "own_code"
class OwnModel(Lfm2ForCausalLM):
    config_class = OwnConfig
"""

folder, ids = Path(sys.argv[1]), [5, 9, 17, 33, 4]
transformers.logging.disable_progress_bar()
model = tiny_model(transformers.AutoConfig.for_model("lfm2")).requires_grad_(False)
model.save_pretrained(folder / "model")
for _ in range(5):
    ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
(folder / "answer.txt").write_text(f"answer {ids[5:]}")

rows = torch.randn(3, 32) / 10
whole = torch.cat([model.get_input_embeddings()(torch.tensor(ids[:8])), rows])
np.save(folder / "rows.npy", rows)
np.save(folder / "injected.npy", model(inputs_embeds=whole[None], use_cache=False).logits[0, -1])

remote = shutil.copytree(folder / "model", folder / "remote")
(remote / "own.py").write_text(OWN_CODE.format(mark=str(folder / "code-ran")))
classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
config = json.loads((remote / "config.json").read_text()) | {"model_type": "own_code", "auto_map": classes}
(remote / "config.json").write_text(json.dumps(config))
