"""Loads checkpoints and their tokenizers. Only here is transformers imported, and only when one is asked for."""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...base.errors import attempt
from ...records.schema import ModelInfo
from .tokens import LAST_USE, checkpoint_folder, suits

Encode = Callable[[str, bool], list[int]]  # takes a text, and whether it starts a sequence


def model_class(config: Any, trusts_code: bool) -> Any:
    import transformers

    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    if type(config) not in kind._model_mapping and hasattr(config, "vision_config") and not trusts_code:
        return transformers.AutoModelForImageTextToText
    return kind


def name_of(folder: Path) -> str:
    """A snapshot in the Hugging Face cache goes by its repository's."""
    repository = folder.parent.parent.name
    is_cached = folder.parent.name == "snapshots" and repository.startswith("models--")
    return repository.removeprefix("models--").replace("--", "/", 1) if is_cached else folder.name


def base_of(folder: Path) -> Path:
    """The folder itself, unless it holds only an adapter."""
    if (folder / "config.json").exists() or not (file := folder / "adapter_config.json").exists():
        return folder
    name = json.loads(file.read_bytes()).get("base_model_name_or_path") or ""
    import huggingface_hub  # noqa: F401 (its cache is searched only once it has been imported)

    places = (checkpoint_folder(str(each)) for each in (name, folder / name, folder.parent / name))
    return next((each for each in places if each is not None and (each / "config.json").exists()), folder)


def needs_own_code(folder: Path) -> bool:
    import transformers

    settings = json.loads((base_of(folder) / "config.json").read_bytes())
    return "auto_map" in settings and settings.get("model_type") not in transformers.CONFIG_MAPPING


def load_model(folder: Path, dtype: Any, devices: list[str], trusts_code: bool, **given: Any) -> tuple[Any, list[str]]:
    """With the names of the weights that the checkpoint lacks."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options: dict[str, Any] = {"trust_remote_code": trusts_code, "local_files_only": True}
    adapter, folder = folder, base_of(folder)
    config = transformers.AutoConfig.from_pretrained(folder, **options)
    release = tuple(map(int, transformers.__version__.split(".")[:2]))
    options["dtype" if release >= (4, 56) else "torch_dtype"] = dtype
    if len(devices) > 1:
        import torch

        room = {torch.device(each).index or 0: torch.cuda.mem_get_info(each)[0] for each in devices}
        options |= {"device_map": "balanced", "max_memory": room}
    options |= given
    model, found = model_class(config, trusts_code).from_pretrained(folder, output_loading_info=True, **options)
    if adapter != folder:
        model.load_adapter(str(adapter))
    return (model.to(devices[0]) if len(devices) == 1 else model).eval(), sorted(found["missing_keys"])


def load_tokenizer(folder: Path, trusts_code: bool) -> Any:
    """None if it has none."""
    import transformers

    folder = folder if (folder / "tokenizer_config.json").exists() else base_of(folder)
    # Without files, transformers makes an empty one of the family's class.
    if not any(each.name.startswith(("tokenizer", "vocab")) for each in folder.iterdir()):
        return None
    return attempt(
        lambda: transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts_code, local_files_only=True)
    )


def encoder_for(info: ModelInfo) -> Encode | None:
    """With a copy of the program's tokenizer, or else with the one beside the checkpoint."""
    used = LAST_USE.tokenizer()
    is_its_own = used is not None and suits(len(used), info)
    tokenizer = load_tokenizer(Path(info.path), False) if info.path and not is_its_own else copy.deepcopy(used)
    return None if tokenizer is None else encoder_of(tokenizer)


def encoder_of(tokenizer: Any) -> Encode:
    def encode(text: str, is_start: bool) -> list[int]:
        last_use = dict(vars(LAST_USE))  # which is evidence about the program
        try:
            return list(tokenizer(text, add_special_tokens=is_start)["input_ids"])
        finally:
            vars(LAST_USE).clear()
            vars(LAST_USE).update(last_use)

    return encode
