"""Right logits, and a wrong choice made from them."""

import torch
import transformers as tf
from case import case
from tiny.inputs import EOS, PAD, VOCAB, best, fixed_prompt, prompt, random_ids
from tiny.library import SIZES, bart, causal_lm, mild_lm
from tiny.plain import Decoder, PlainAttention, seeded
from torch import nn


@case(
    "https://github.com/anordin95/run-llama-locally/pull/1",
    steps=[0, 1],
    says=r"^(?=.*(logits|token|pick|argmax|predict))(?=.*((first|wrong|earlier|another) (position|row|index)"
    r"|(position|index) 0\b|(not|instead of|rather than)( from| at| of)? the (last|final)))",
)
def next_token_from_the_first_position(wrong):
    """The loop picks the next token from the logits at the text's first position, and not at its last."""
    model, text = seeded(Decoder, PlainAttention), prompt(6)
    for _ in range(5):
        logits = model(text)[:, 0 if wrong else -1]
        text = torch.cat([text, logits.argmax(-1, keepdim=True)], 1)
    return text


@case(
    "https://github.com/karpathy/nanoGPT/issues/738",
    steps=[0, 1],
    says=r"temperature[^.]*(\b0\b|zero)|(zero|\b0\b)[^.]*temperature|divi\w+[^.]*by (zero|0\b)",
)
def temperature_of_zero(wrong):
    """Temperature 0 is meant as greedy decoding, but the sampler divides the logits by it."""

    class GPT(Decoder):
        def generate(self, idx, max_new_tokens, temperature=1.0):
            for _ in range(max_new_tokens):
                logits = self(idx)
                if temperature == 0 and not wrong:
                    chosen = best(logits)
                else:
                    chosen = (logits[:, -1] / temperature).softmax(-1).multinomial(1)
                idx = torch.cat([idx, chosen], 1)
            return idx

    return seeded(GPT, PlainAttention).generate(fixed_prompt(5), 6, temperature=0.0)


@case(
    "https://github.com/generative-computing/mellea/issues/40",
    steps=[],
    says=r"do_sample|^(?=.*(temperature|top_[pk]|seed|sampl))(?=.*(ignor|no effect|unused|not (used|applied)|greed))",
)
def temperature_without_sampling(wrong):
    """A backend passes on a seed and a temperature but never turns sampling on, so every answer is the greedy one."""
    model, ids = causal_lm(), prompt(6)

    def ask(seed, temperature):
        torch.manual_seed(seed)
        options = {"temperature": temperature} | ({} if wrong else {"do_sample": True})
        return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, **options)

    return torch.cat([ask(seed, 0.9) for seed in (1, 2)], 1)


@case(
    "https://github.com/david-thrower/cerebros-core-algorithm-alpha/issues/294",
    steps=[0, 1],
    says=r"^(?=.*penal)(?=.*(negative|\bsign\b|rais|boost|reward|favou?r|more likely|increas|promot"
    r"|opposite|wrong way))",
)
def penalty_rewards_negative_logits(wrong):
    """The repetition penalty divides negative logits too, which makes the tokens already seen more likely."""
    model, tokens, repetition_penalty = seeded(Decoder, PlainAttention), fixed_prompt(5), 1.3
    model.lm_head.bias = nn.Parameter(torch.full((VOCAB,), -30.0))  # a trained model's logits can all be negative
    for _ in range(8):
        scores = model(tokens)[:, -1]
        used = scores.gather(1, tokens)
        if wrong:
            used = used / repetition_penalty
        else:
            used = torch.where(used < 0, used * repetition_penalty, used / repetition_penalty)
        tokens = torch.cat([tokens, scores.scatter(1, tokens, used).argmax(-1, keepdim=True)], 1)
    return tokens


@case(
    "https://github.com/state-spaces/mamba/issues/221",
    steps=[0, 1],
    says=r"min[-_ ]?p\b|^(?=.*(filter|threshold|sampler|mask|cut-?off|process|-inf))(?=.*((every|all)( \w+){0,2} "
    r"(tokens?|logits?|scores?|candidates?)|no (token|candidate)|nothing (is )?left|(whole|entire) vocab))",
)
def min_p_measured_on_logits(wrong):
    """The min-p filter scales token 0's logit where it means the top probability, and so removes every token."""
    model = causal_lm(tf.MambaForCausalLM, state_size=4, tie_word_embeddings=False)
    # A trained model's logits can all lie far below zero, which softmax does not mind.
    model.lm_head.bias = torch.nn.Parameter(torch.full((SIZES["vocab_size"],), -30.0))
    text = fed = prompt(6)
    cache = None
    for _ in range(4):
        out = model(fed, cache_params=cache, use_cache=True)
        cache, logits = out.cache_params, out.logits[:, -1] / 0.7
        if wrong:
            unlikely = logits < 0.05 * logits[:, PAD]
        else:
            chances = logits.softmax(-1)
            unlikely = chances < 0.05 * chances.max()
        fed = torch.multinomial(logits.masked_fill(unlikely, -torch.inf).softmax(-1), 1)
        text = torch.cat([text, fed], 1)
    return text


@case(
    "https://github.com/huggingface/transformers/issues/15169",
    steps=[2],
    says=r"prefix_?(allowed|constrained)|min(imum)?[_ ]?length"
    r"|(every|all)\b[^.]*(token|score|logit)[^.]*(-inf|banned|masked|forbid|ruled out|removed)"
    r"|(bans?|masks?|forbids?|rules? out|removes?) (every|all)"
    r"|no (token|candidate)[^.]*(left|allowed|remain)"
    r"|leaves? no (token|candidate)",
)
def constraints_leave_no_token(wrong):
    """The allowed list holds only EOS while a minimum length bans it, so nothing can be sampled."""
    model = bart(EOS)
    # Summarizing checkpoints ship with such a default.
    model.generation_config.min_length = 8

    def allowed(row, so_far):
        return [10, 11, 12] if len(so_far) < 3 else [EOS]

    options = {} if wrong else {"min_length": 0}
    return model.generate(prompt(8), do_sample=True, max_new_tokens=10, prefix_allowed_tokens_fn=allowed, **options)


@case(
    "https://github.com/dottxt-ai/outlines/issues/1128",
    steps=[4, 5],
    says=r"^(?=.*(processor|constraint|guide|fsm|pattern))"
    r"(?=.*(re-?us|stale|(not|never|without a) reset|(earlier|previous|first|last) (call|request|prompt|generat)))",
)
def constraint_remembers_the_first_prompt(wrong):
    """A constraining logits processor is reused, and still counts from where the first call's prompt ended."""

    class Pattern(tf.LogitsProcessor):
        def __init__(self):
            self.allowed, self.start = [range(10, 20), range(30, 60), range(30, 60), [2]], None

        def __call__(self, input_ids, scores):
            if self.start is None:
                self.start = input_ids.shape[1]
            bias = torch.full_like(scores, -torch.inf)
            bias[:, list(self.allowed[input_ids.shape[1] - self.start])] = 0
            return scores + bias

    model, shared, answers = mild_lm(eos_token_id=2), Pattern(), []
    for ids in (random_ids(5), random_ids(10, seed=2)):
        processors = tf.LogitsProcessorList([shared if wrong else Pattern()])
        out = model.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=processors, max_new_tokens=8)
        answers.append(out[0, ids.shape[1] :])
    return torch.cat(answers)


@case(
    "https://github.com/huggingface/transformers/pull/33534",
    steps=[],
    says=r"(draft|assistant|candidate|propos).*(greed|argmax|not sampled|most likely|top token)"
    r"|(greed|argmax).*(draft|assistant|candidate|propos)",
)
def greedy_drafts_in_speculative_sampling(wrong):
    """The assistant drafts greedily, but the acceptance rule takes its drafts for samples, which biases the text."""
    model, assistant = causal_lm(eos_token_id=None), causal_lm(eos_token_id=None, num_hidden_layers=1)
    draft = assistant.generate
    if wrong:
        assistant.generate = lambda *args, **kwargs: draft(*args, **kwargs | {"do_sample": False})
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    ids = prompt(6)
    return model.generate(
        ids, attention_mask=torch.ones_like(ids), assistant_model=assistant, do_sample=True, top_k=0, max_new_tokens=12
    )
