"""Every record that a trace stores as JSON, declared once.

The recorder imports this file as it is. The build reads it with generate.py, and makes the C++ structs, their JSON
names and the tables of trace-fields.md from it. A field's comment is its documentation in all three.

The names are part of the file format: add fields, and rename none. A field that is absent from a trace has its default.
"""

from collections.abc import MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, TypedDict, TypeVar

T = TypeVar("T")

Shape: TypeAlias = Sequence[int]
Runs: TypeAlias = Sequence[list[int]]  # ascending pairs of a beginning and an excluded end
Digest: TypeAlias = str  # 16 hexadecimal digits
IntArray: TypeAlias = Sequence[Any]  # nested lists of integers
# These lie in the row's blob as float32. The recorder gives a NumPy array, an `array("f")` or `PlacedFloats`.
Float: TypeAlias = Any
FloatList: TypeAlias = Any
FloatArray: TypeAlias = Any
# An absent record that is the same as an empty one. C++ holds it by value.
OrEmpty: TypeAlias = T | None
# A field that is held in memory only, or in a column of its own.
Unstored: TypeAlias = Annotated[T, None]
# Any other `Annotated` gives the name under which a field is stored, where that cannot be its name in code.

NO_TOKEN = -1  # stands in `ids` for an embedding row, and in `chosen` where no token was chosen
PROJECTIONS = 4  # the number of projections that summarise a vector
WEIGHT_LINES = 16  # the number of a weight's columns, and of its rows, that its fingerprint sums

# The kinds of mask, which are transformers' layer types.
FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"
RECURRENT = "linear_attention"

# The kinds of key that a query can see though they are not its sequence's.
UNWRITTEN = "unwritten"
FOREIGN = "foreign"
REPEATED = "repeated"
UNKNOWN_KEY = "unknown"

# What a trace keeps, if not everything.
LATEST_STEPS = "latest"
SOME_REQUESTS = "requests"

# The witnesses that a run is held to.
WEIGHT_FILES = "weight files"
CONFIG_FILE = "config file"
LIBRARY_MODEL = "library model"
IN_FLOAT32 = "float32"
PLAIN_ATTENTION = "plain attention"
TRAINING_BRANCH = "training branch"
ROW_ALONE = "row alone"
TOKENIZER_FILE = "tokenizer file"
CHAT_TEMPLATE = "chat template"
OWN_LOGITS = "logits"
PRINTED_TEXT = "printed text"

ERROR = "error"
WARNING = "warning"


@dataclass
class TokenLimits:
    """The settings of generation_config.json that rule tokens out. They act as transformers' processors do."""

    min_p: float | None = None  # applies only when sampling
    no_repeat_ngram_size: int | None = None
    min_new_tokens: int | None = None
    min_length: int | None = None
    bad_words_ids: Sequence[Sequence[int]] = ()
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()


@dataclass
class Sampling:
    """How tokens are drawn. Decoding is greedy unless one of the first three is set."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0
    repetition_penalty: float | None = None  # applies to greedy decoding too
    limits: OrEmpty[TokenLimits] = None


@dataclass
class LoadOptions:
    """How a model is loaded. Empty values ask for the defaults."""

    dtype: str = ""
    devices: Sequence[str] = ()
    tp: int = 1  # the number of tensor-parallel shards
    tp_plan: dict[str, str] = field(default_factory=dict)


@dataclass
class RunOptions:
    """How a loaded model is stepped."""

    cache: str = "dynamic"
    max_cache_len: int | None = None
    prefill_chunk: int | None = None
    max_new_tokens: int = 100
    ignore_eos: bool = False
    sampling: OrEmpty[Sampling] = None
    max_length: int | None = None  # of the whole sequence


@dataclass
class ReportFocus:
    """The step that a report is about."""

    branch: int
    step: int


@dataclass
class SessionInfo:
    """The row of `session`: who wrote the trace, and with which options."""

    writer: str
    versions: dict[str, str]  # of the libraries
    load: OrEmpty[LoadOptions] = None
    run: OrEmpty[RunOptions] = None
    holds_sequence: bool = False  # the segments and the chosen tokens are all the input, so it can be run again
    redacted: bool = False  # only shapes and stored findings are left
    command: str = ""  # of the recorded program, as a POSIX shell reads it. Secrets are masked here and in all text
    rank: int | None = None  # among the processes of a distributed run
    group: str = ""  # the same for the ranks that work together
    script: str = ""  # the recorded program's source
    # `latest` if old steps may have been dropped for size, or `requests` if the trace was cut out of another for a
    # report. Its steps then keep their numbers, and need not start at 0.
    keeps: str = ""
    run_id: str = ""  # the same for all the processes of one run
    part: int | None = None  # the N of NAME.N.gstrace, if another process had the plain name
    ranks: int | None = None  # how many a launcher started under `record`. Each writes a trace
    options: Sequence[str] = ()  # that `record` was given
    verifies: bool = False  # the reference was asked for by name
    focus: ReportFocus | None = None


@dataclass
class Ending:
    """The row of `ending`, which a writer adds last."""

    remarks: list[str]  # those that belong to no step
    lost: list[str]  # why steps of the program are not in the trace, which makes it incomplete
    traces: int | None = None  # how many the run had written by then, if more than one
    idle: bool = False  # a worker waits for work, and deletes this row if any comes. It counts once the worker is gone


@dataclass
class DeviceInfo:
    name: str
    description: str
    simulated: bool = False


@dataclass
class Holding:
    """The weights that one device holds. A tied weight counts once on each device, where it is first used."""

    device: str
    bytes: int


@dataclass
class ModuleInfo:
    """One part of a layer."""

    kind: str  # `attention`, `mamba`, `mamba2`, `mlp` or `moe`
    name: str
    sizes: dict[str, int] = field(default_factory=dict)


@dataclass
class LayerInfo:
    name: str
    mask: str = ""  # the kind that it takes; empty for a layer that treats each position alone
    window: int | None = None
    blocks: list[ModuleInfo] = field(default_factory=list)
    weights: Sequence[Holding] = ()
    may_have_window: bool = False  # nothing says whether it is meant to see all of its past
    chunk: int | None = None  # the length of the blocks within which it attends
    parts: Sequence[str] = ()  # the modules whose outputs it adds to the residual stream, attention first


@dataclass
class Placeholder:
    """A token that holds the place of an image, a video or audio in a prompt."""

    kind: str
    id: int
    is_declared: bool  # by the configuration, and not only by its spelling


@dataclass
class ChatForm:
    """What a chat template writes around its turns."""

    end_of_turn: int | None  # the special token after a reply
    starts_with_bos: bool
    after_user: str  # the text that closes a user's turn
    generation_prompt: str  # the text that then opens the reply
    specials: Sequence[str]  # the spellings of its special tokens


@dataclass
class SpecialTokens:
    """From a model's configuration, and the tokenizer beside its weights."""

    bos: int | None = None
    pad: int | None = None
    eos: int | None = None  # the tokenizer's
    placeholders: list[Placeholder] = field(default_factory=list)
    chat: ChatForm | None = None
    adds_bos: bool = False  # the tokenizer does, unless it is told not to


@dataclass
class HeadRecord:
    """A model's head, compared with its embeddings and its checkpoint."""

    equals_embedding: bool
    in_checkpoint: int  # how many different matrices of its shape the checkpoint has
    in_model: int  # and how many the model has


@dataclass
class ModelInfo:
    """A row of `models`."""

    name: str
    path: str = ""  # empty for the built-in model. One in the home folder starts with `~`
    family: str = ""
    dtype: str = ""
    positions: str = ""  # `learned`, `rotary`, `none`, or empty if it is not known
    position_axes: int = 1  # 3 for M-RoPE
    width: int = 0
    vocabulary: int = 0
    context: int | None = None
    parameters: int = 0
    embedding_norm: float = 0  # the median length of a token's embedding
    eos_ids: Sequence[int] = ()
    devices: Sequence[DeviceInfo] = ()
    embedding_weights: Sequence[Holding] = ()
    head_weights: Sequence[Holding] = ()
    layers: list[LayerInfo] = field(default_factory=list)
    notes: Sequence[str] = ()
    tokens: OrEmpty[SpecialTokens] = None
    has_encoder: bool = False  # it attends to an encoder's output
    head: HeadRecord | None = None
    image_marker: str = ""  # the argument that lets the tokens of an image see one another
    ranks: Sequence[int] = ()  # of the processes that each hold a shard of it
    weights_digest: str = ""  # of a sample of its weights, in 16 hexadecimal digits. Python writes none
    weights_hash: str = ""  # the same of all its weights
    is_gguf: bool = False  # llama.cpp ran it from the file at `path`. Its `dtype` is `int8` if that is quantised
    weight_error: float = 0  # how far that file's types typically put its weights from the checkpoint's


@dataclass
class Segment:
    """A row of `segments`: text with its ids, ids alone, or embedding rows. They count from 0 along a branch."""

    kind: Literal["text", "ids", "embeddings"] = "ids"
    row: int = 0
    text: str = ""
    source: str = ""  # the file that the embeddings came from
    ids: Sequence[int] = ()
    embeddings: FloatArray = None  # [length, width]
    role: str = ""  # of the chat turn that it is a part of


@dataclass
class Prompt:
    """One row of a request's prompt, padding included."""

    ids: list[int]  # -1 for an embedding row
    digests: Sequence[Digest] = ()  # of those embedding rows, in order
    padding: Runs = ()
    past: int = 0  # the positions that the caller says are cached before it


@dataclass
class RequestAttachment:
    """A tensor that came with a prompt."""

    name: str  # of the argument that held it
    shape: Shape
    digest: Digest | None
    kind: str  # `image`, `video`, `audio`, an encoder's `source`, PEFT's `soft_prompt`, `prefix` or `adapter`, or empty
    places: int | None = None  # the placeholders that it needs


@dataclass(eq=False)
class Request:
    """A row of `requests`: what a caller asked for."""

    id: int  # this and the next repeat their columns, which are what a reader goes by
    step: int = -1  # the first that served it, once that has been written
    inferred: bool = False  # there was no call such as `generate`, so the prompt is only what the first step fed
    source: str = ""  # the calling line
    prompts: list[Prompt] = field(default_factory=list)
    attachments: Sequence[RequestAttachment] = ()
    given: dict[str, str] = field(default_factory=dict)  # the settings as the caller gave them
    # The settings in force, with the `mode`, the `processors` and `criteria`, `limit` if that is the library's default,
    # and for `reused CLASS` the request that the object first served.
    settings: dict[str, str] = field(default_factory=dict)
    eos_ids: Sequence[int] = ()
    max_new_tokens: int | None = None
    returned: Sequence[list[int]] = ()  # the new tokens of each row that the call returned
    drafts_for: int | None = None  # the request whose assistant model made this one
    name: str = ""  # by which a server knows it


@dataclass
class TopK:
    """The likeliest tokens, best first."""

    ids: list[int]
    logits: FloatList
    probabilities: FloatList


@dataclass
class PaddingEffect:
    """What a logits processor gave for a padded row, compared with what it gives for the row alone."""

    processor: str
    token: int = NO_TOKEN  # whose score differs most
    best: int = NO_TOKEN
    best_alone: int = NO_TOKEN


@dataclass
class RowRecord:
    """What came of a row, or of one sequence in it."""

    request: str = ""  # only format 1 has it here
    parent: int | None = None  # the row of the cache's last step that this one continues, if it is not the same
    choice_index: int | None = None  # the fed position whose logits these are
    top: OrEmpty[TopK] = None  # before the logits processors
    processed: OrEmpty[TopK] = None  # after them
    stop: str = ""  # `eos`, `length`, `criteria` or empty
    likeliest: Sequence[int] = ()  # the best token after each of the positions just before `choice_index`
    recent: Sequence[int] = ()  # the last tokens that the loop holds for a beam or a draft, up to the last one fed
    padding_effect: PaddingEffect | None = None
    least_likely: int | None = None  # only in a hand-written loop
    goes_on_alone: str = ""  # the stopping criterion that ended the row, and that does not when it is given it alone
    likeliest_first: int | None = None  # the best token after the first position that has logits, if there are several


@dataclass
class SequenceRecord:
    """The part of a row that continues one sequence. Its slots count that sequence's positions, wherever they lie."""

    id: int  # counts within a model
    # The sequence whose first `past` slots it starts with, if that is not itself. The parent counts as it was before
    # the step, or with `begin` above 0, as an earlier part of the row left it.
    parent: int | None = None
    request: int | None = None
    row: int = 0
    begin: int = 0  # in the row
    fed: int = 0
    past: int = 0
    guessed: bool = False  # nothing that it computed showed what it continues
    overwrites: bool = False  # the caller sent it to slots that held later positions
    outcome: RowRecord | None = None  # for a sequence that does not end its row
    chosen: int | None = None  # likewise. Of several tokens that were accepted, it is the last


@dataclass
class FedEmbedding:
    """A row of embeddings that was fed in the place of a token."""

    row: int
    index: int
    segment: int | None = None
    segment_row: int | None = None
    digest: Digest = ""
    norm: Float = None
    computed: bool = False  # a part of the model made it, such as a vision tower
    token: int | None = None  # that the model was given in its place


@dataclass
class StrayKeys:
    """Keys that a sequence saw and that are not its own. A place counts the keys that attention was handed."""

    kind: str  # `unwritten`, `repeated`, `foreign` or `unknown`
    query: int  # the first that saw any, counted from the sequence's first in this step
    places: Runs
    step: int | None = None  # that wrote the first of them


@dataclass
class KeyRead:
    """How the keys that attention was handed differ from what one sequence has written."""

    sequence: int  # an index into the step's `sequences`
    written: Runs = ()  # the places of its new keys
    lost: Runs = ()  # its slots that attention was not handed
    rotated: Runs = ()  # its slots whose value is as it was written, and whose key is not
    altered: Runs = ()  # its slots whose value has changed
    drift: float = 0  # how far those moved, over how far its rows lie from one another
    strays: Sequence[StrayKeys] = ()
    values_are_keys: bool = False  # those slots hold their keys where their values belong


@dataclass
class MaskRecord:
    """What each query saw. A recurrent mask has one query, whose keys are the positions fed."""

    kind: str
    rows: int
    queries: int
    keys: int
    first_key: int = 0  # the slot of key 0
    runs: Sequence[Runs] = ()  # for each row and query, the slots of its own sequence that it saw, less `first_key`
    implied: str = ""  # how attention aligned the queries, if it was given no mask
    reads: Sequence[KeyRead] = ()  # for each sequence whose keys were not simply all there, in order


@dataclass
class SourceRecord:
    """What an encoder gave for one row."""

    length: int
    padding: Runs | None = None  # by the encoder's mask, if its call was seen
    unmasked: Runs = ()  # pad tokens that the encoder attended to


@dataclass
class StaleKeys:
    """Keys that were computed from another output of the encoder."""

    row: int
    step: int | None  # that first had them


@dataclass
class CrossRead:
    """The cross-attention of the layers that read alike. The keys of its mask are positions of the source."""

    layers: list[int]
    mask: MaskRecord
    stale: Sequence[StaleKeys]


@dataclass
class Scatter:
    """The last `masked_scatter` of rows into a prompt before a step."""

    places: int
    rows: int


@dataclass
class Dropout:
    """The first dropout that a step applied."""

    rate: float
    layer: int | None
    in_kernel: bool  # it was an argument of an attention kernel
    training: bool  # some part of the model is in training mode


@dataclass
class SourcePlace:
    """A line of the recorded program, or of a library that it uses."""

    file: str
    line: int
    function: str  # its qualified name
    statement: str = ""  # the text of the line, where that is kept


@dataclass
class Draws:
    """What `torch.multinomial` drew since a hand-written loop's last step. Each list has an entry for each sample."""

    width: int  # of the distributions
    drawn: list[int]
    likeliest: list[int]  # in its distribution
    peak: FloatList  # the probability of that
    places: Sequence[SourcePlace] = ()


@dataclass
class InputRecord:
    """A tensor that reached the model or a layer."""

    path: str
    shape: Shape
    dtype: str
    device: str
    bytes: int
    before: Digest | None = None  # the step
    after: Digest | None = None


@dataclass
class TransferRecord:
    """A copy from one device to another."""

    what: str
    source: Annotated[str, "from"]
    to: str
    bytes: int
    layer: int  # -1 before the first layer, and the number of layers for the head


@dataclass
class KvRecord:
    """A layer's KV cache."""

    kind: str  # `dynamic`, `static`, `ring` or `none`
    dtype: str
    key_projection: Annotated[Shape, "k_proj"]  # [rows, fed, heads, head_dim]
    value_projection: Annotated[Shape, "v_proj"]
    shape: Shape = ()  # [rows, heads, slots, head_dim], after the step
    capacity: int | None = None  # of a static cache, in positions
    length_before: int = 0
    length_after: int = 0
    written: Runs = ()  # slots
    bytes: int = 0


@dataclass
class StateRecord:
    """A layer's recurrent state. Mamba's channels are summarised in at most 64 bands, which count as heads."""

    dtype: str = ""
    shape: Shape = ()
    conv_shape: Shape = ()
    length: int = 0  # the positions that it was given
    padding: Sequence[int] = ()  # how many of them were padding, in each row
    before: Sequence[Digest] = ()  # for each row
    after: Sequence[Digest] = ()
    # Stands in for the last step's `after`, in this step's order of rows, if the run went on from a replay that rounded
    # differently.
    rebuilt: Sequence[Digest] = ()
    norm: FloatArray = None  # [rows, heads]
    change: FloatArray = None  # [rows, heads]
    bytes: int = 0
    dropped: bool = False  # it was handed a used state, and a cache position of 0 that makes it start anew
    # The same as `before` and `after` without the convolution window. Only a step of several positions has them.
    recurrent_before: Sequence[Digest] = ()
    recurrent_after: Sequence[Digest] = ()


@dataclass
class ShardRecord:
    """The part of a layer that one device ran."""

    device: str = ""
    inputs: Sequence[int] = ()  # indices into the step's `inputs`
    kv: KvRecord | None = None
    state: StateRecord | None = None


@dataclass
class LayerRecord:
    layer: int
    mask: int | None = None  # an index into the step's `masks`
    shards: Sequence[ShardRecord] = ()
    projection: FloatArray = None  # of its output: [rows, fed, 4]
    norm: FloatArray = None  # [rows, fed]
    non_finite: int = 0  # how many of its output's values were NaN or infinite
    output_shape: Shape = ()  # if the output was not one vector for each position fed


@dataclass
class NamedTensor:
    """A variable of the frame that threw."""

    name: str
    shape: Shape
    dtype: str
    device: str
    in_statement: bool
    extremes: Sequence[int] = ()  # the least and the greatest value, if it holds integers
    flaw: str = ""  # `emptied` for a row that is all -inf, `infinite` or `nan`


@dataclass
class MissingName:
    """An attribute that an object does not have."""

    owner: str  # its class
    name: str
    library: str  # that the class comes from
    version: str
    nearest: Sequence[str]


@dataclass
class Frequencies:
    """A table from which the rotary encoding is made."""

    name: str
    is_blank: bool  # it is all zeros, or not finite
    values: FloatList = None
    configured: FloatList = None  # what the configuration gives


@dataclass
class StepError:
    """The exception that ended a step."""

    message: str
    layer: int | None = None
    function: str = ""
    statement: str = ""
    tensors: Sequence[NamedTensor] = ()
    missing: MissingName | None = None
    owner: str = ""  # the class whose method `function` is
    is_stop: bool = False  # the program raised it on purpose, to cut the call short
    places: Sequence[SourcePlace] = ()  # the frames outside torch that it passed through, the innermost first


class TableChange(TypedDict):
    """New entries of a sequence's block table. A step has dozens, and Python writes a dictionary fastest."""

    sequence: int  # an index into the step's `sequences`
    first: int  # the place in the table of the first of them
    blocks: list[int]


@dataclass
class BlockCopy:
    source: Annotated[int | None, "from"]  # absent if the block is cleared
    to: int


@dataclass
class PagedKeys:
    """The attention layers that share their block tables. Slot `s` lies in block `s / block_size`."""

    layers: list[int]
    block_size: int
    slots: Sequence[int]  # in which each fed position was stored, or -1
    changes: Sequence[TableChange]
    copies: Sequence[BlockCopy]  # made before the step
    loaded: Sequence[int]  # blocks filled from outside the server, with the prefix of a sequence that starts here


@dataclass
class PagedStates:
    """The recurrent layers that share their slots. Each list has an entry for each sequence."""

    layers: list[int]
    slots: list[int]
    before: Sequence[Digest]  # of a sample of the state; 0 if the kernel is told not to read it
    after: Sequence[Digest] = ()


@dataclass
class PoolRecord:
    """What a server's step did in its pool of blocks and states."""

    keys: list[PagedKeys]
    states: list[PagedStates]
    released: Sequence[int]  # the ids of the sequences that have ended or been preempted since the last step
    ended: Sequence[int]  # those of them that will not go on


@dataclass
class KernelMask:
    """What an attention kernel was told. A sequence's queries are its last keys."""

    kind: str
    lengths: Sequence[int]  # of the sequences
    window: int | None


@dataclass
class Tops:
    """The likeliest tokens at each sequence's last position. Each array is [sequences, tokens]."""

    ids: FloatArray  # -1 for a sequence without logits
    logits: FloatArray
    probabilities: FloatArray


@dataclass
class BatchColumns:
    """A server's step as it is stored. A reader makes the step's sequences, masks and layers from it."""

    ids: MutableSequence[int]  # for each position fed, like the next two
    positions: Sequence[int]
    origins: str
    # For each sequence, its id, which is also its request's. Without this, the step has sequences and masks of its own.
    requests: Sequence[int]
    starts: Sequence[int]  # where each sequence begins in the row, and then the row's end
    pasts: Sequence[int]
    chosen: Sequence[int]  # each sequence's last chosen token, or -1
    top: OrEmpty[Tops]
    masks: list[KernelMask]
    layer_masks: list[int]  # each layer's index into `masks`, or -1
    device: str  # with `layer_masks`, it stands for `layers` where no layer's output was recorded


@dataclass
class EditValues:
    """The vector that an edit added, or the tensor that it put in."""

    edit: int  # an index into the step's `edits`
    values: FloatArray


@dataclass
class StepDetails:
    """A row of `details`: all of a step but its outline."""

    fault: str = ""  # that was injected on purpose. No rule reads it
    edits: Sequence[str] = ()  # likewise
    edit_values: Sequence[EditValues] = ()
    source: str = ""  # the calling line, as FILE:LINE: TEXT
    source_function: str = ""  # that holds it
    restarted: bool = False  # the loop was entered anew, with a filled cache
    reach: int | None = None  # how far into the padded sequence the loop meant to get
    sees_ahead: str = ""  # why queries may see later keys, if the model is built to let them
    needs_reference: bool = False  # it was compiled, so the verdict is incomplete unless a reference judges it
    settings: dict[str, str] = field(default_factory=dict)  # only format 1 has a request's settings here
    remarks: list[str] = field(default_factory=list)  # what could not be read
    sampling: Sampling | None = None
    row_records: Annotated[list[RowRecord], "rows"] = field(default_factory=list)
    sequences: list[SequenceRecord] = field(default_factory=list)  # they tile the rows, in order
    applied_positions: IntArray = ()  # [rows, fed], if the model applied others than it was given; -1 where not known
    key_positions: IntArray = ()  # [rows, fed], if the keys were rotated by other positions than their queries
    embeddings: Sequence[FedEmbedding] = ()  # in order of row and index
    masks: list[MaskRecord] = field(default_factory=list)
    attachments: Sequence[RequestAttachment] = ()  # that the model was given for this step
    side_inputs: Sequence[str] = ()  # the names of those that reached the decoder beside its tokens
    sources: Sequence[SourceRecord] = ()  # for each row
    cross: Sequence[CrossRead] = ()
    dropout: Dropout | None = None
    scatter: Scatter | None = None
    draws: Draws | None = None
    frequencies: Sequence[Frequencies] = ()  # those that are new, or have changed
    inputs: list[InputRecord] = field(default_factory=list)
    transfers: list[TransferRecord] = field(default_factory=list)
    layers: list[LayerRecord] = field(default_factory=list)  # those that the step reached
    pool: PoolRecord | None = None
    batch: BatchColumns | None = None  # only on the way to and from the file
    error: StepError | None = None
    # [parts, rows, fed, 5]: the projections and the norm of what each of the layers' `parts` gave. The norm is -1 for
    # one that could not be read.
    parts: FloatArray = None


@dataclass
class PoolPlace:
    """The block or state slot of a server that held another request's work."""

    is_state: bool
    layer: int
    number: int
    writer: int | None  # a request
    written_at: int  # a step


@dataclass
class Mark:
    """Where a view draws the expected beside the actual. Marks can name tokens, so redaction drops them."""

    step: int
    row: int
    slot: int | None  # for a mask, the query's
    mask: str  # the kind that `slots` are keys of
    slots: Runs  # those that should have been written, or seen
    expected: str
    seen: str
    place: PoolPlace | None


@dataclass
class Finding:
    """What a rule found. Its message is its facts, cause and fix, one after another."""

    rule: str
    severity: str
    step: int
    last_step: int
    layer: int | None
    row: int
    part: str  # the layer's name among the model's modules
    facts: Annotated[str, "message"]  # what was seen, and what was expected
    cause: str  # empty unless the evidence shows one
    fix: str
    places: Sequence[SourcePlace]  # the likeliest place of the fault first
    follows: str  # the rule of the earlier finding that explains this one
    source: str  # the calling line
    marks: Sequence[Mark]
    request: int | None
    rank: int | None
    proof: str  # the experiment that confirmed its cause
    branch: Unstored[int]
    trace: Unstored[str]  # its file's name, if the run has several
    cache: Unstored[int | None]  # of its step, unless that is a server's pool
    quotes_input: Unstored[bool]  # its text holds a token
    is_suspicion: Unstored[bool]  # a reference settles it, either way


@dataclass
class Coverage:
    """How much of a run was compared with a reference, and how tightly."""

    steps: int  # that fed something, and did not fail
    judged: int
    tolerance: Float  # the widest that was used


@dataclass
class Verdict:
    """It is stored only in a trace that has lost the evidence, by redaction or by being cut out of another."""

    KIND: ClassVar[str] = "findings"

    findings: Sequence[Finding]  # the earliest step first, and within a step the root cause first
    unchecked: dict[str, str]  # why each of these rules could not judge
    remarks: Sequence[str]  # what the writer could not see, and the reader could not read
    complete: bool | None  # whether all of the run was seen, if that is known
    lost: Sequence[str]  # why it was not
    reference: Coverage | None  # if one was run
    heard: Sequence[str]  # the witnesses that the run was held to
    notes: Sequence[str]  # what the program may well do on purpose, which is no finding


@dataclass
class Rounding:
    """How far rounding alone moves a model's results, measured in a reference pass for this step."""

    KIND: ClassVar[str] = "rounding"

    step: int
    layers: FloatList  # for each of the model's
    logits: Float | None
    row: Unstored[int]
    parts: FloatList = None  # for each of its layers' parts: at a typical position, where `layers` has the worst


@dataclass
class ReferenceGap:
    """Why one row of a step has no reference. The engine and format 1 store its distances from one here as well."""

    KIND: ClassVar[str] = "reference"

    step: int
    row: int
    index: Sequence[int] = ()  # for each layer, the fed position that is furthest off
    layers: FloatList = None
    logits: Float | None = None
    problem: str = ""  # why there are no figures
    out_of_time: bool = False  # the only problem is that the default reference had used up its time
    windows: Unstored[Sequence[int]] = ()  # by layer
    places: Unstored[Sequence[int]] = ()  # by layer, where `index` lies in the sequence, padding aside
    without_hooks: Unstored[bool] = False
    made_mask: Unstored[bool] = False
    unseen_past: Unstored[bool] = False
    rounding: Unstored[Rounding | None] = None
    request: Unstored[int | None] = None
    parts: Unstored[Sequence[FloatList]] = ()  # for each position, its distance at each stage of the model


@dataclass
class ReferenceOutput:
    """What a cache-free pass gave at some of the positions that a step fed to one sequence."""

    KIND: ClassVar[str] = "reference_output"

    step: int
    row: int
    indices: Runs  # in the row
    layers: Sequence[int]
    projection: FloatArray  # [layers, indices, 4]
    norm: FloatArray  # [layers, indices]
    past: int  # the positions before them in the pass
    windows: Sequence[int]  # for each layer, the keys that the pass's last query saw: 0 for all, -1 if not known
    logits: FloatList  # of the sequence's top tokens
    without_hooks: bool  # the model has hooks of the program's own, which the pass did not fire
    made_mask: bool  # the model takes its mask from its caller, and the pass gave it a plain causal one
    unseen_past: bool  # only the request says what the cache holds
    parts: FloatArray = None  # [parts, indices, 5], as a step has them. Only half precision needs them


@dataclass
class Trial:
    """The last position of a reference pass that was given a suspected fault."""

    kind: str  # `plain`, `positions`, `keys`, `chunks`, `no_state`, `no_window` or `as_fed`
    numbers: Sequence[int]  # of the fault
    layers: Sequence[int]
    projection: FloatList  # [layers, 4]
    norm: FloatList
    logits: FloatList


@dataclass
class Diagnosis:
    """One position of a step that looked wrong, compared with passes of exactly its length."""

    KIND: ClassVar[str] = "diagnosis"

    step: int
    row: int
    index: int
    layer: int
    trials: list[Trial] = field(default_factory=list)
    parts: Sequence[str] = ()  # of the layer, in the order in which they are computed
    ours: FloatList = None  # [parts, 5]: the projections and the norm of each part in the step
    theirs: FloatList = None  # the same in the reference
    keys: FloatList = None  # for each position, how far its key was from the reference's when it was written
    values: FloatList = None


@dataclass
class PinnedTensor:
    """A full tensor, recomputed for one step."""

    KIND: ClassVar[str] = "tensor"

    name: str  # `state`, `convolution`, `attention` or `lens`
    row: int
    layer: int
    head: int
    origin: Sequence[int] = (0, 0)  # what the first line and column stand for
    values: FloatArray = None  # two axes
    tokens: Sequence[int] = ()  # for the lens, the token behind each value


@dataclass
class StepItem:
    """Something inside a step that can be looked at."""

    path: str  # a module's name in the outermost model, a weight's, or MODULE/NAME for what a module computes
    kind: str  # `module`, `operation`, `input`, `cache`, `weight`, `buffer`, `frame` or `variable`
    label: str
    parent: int | None = None  # an index into the list, lower than its own
    layer: int | None = None  # that it is, or lies in
    text: str = ""  # a module's class, an operation's other arguments, or a variable's value
    place: SourcePlace | None = None
    dtype: str = ""  # empty unless it has a tensor
    shape: Shape = ()
    axes: Sequence[str] = ()  # their names
    origin: Sequence[int] = ()  # what the first index of each axis stands for
    whole_shape: Shape = ()  # if only the end of the tensor was kept, and `shape` is that of the end
    peak: Float | None = None  # the largest magnitude in the whole, or NaN if that holds one


@dataclass
class StepItems:
    """All that a target has of one step, in the order in which it was computed. A trace does not store it."""

    items: list[StepItem]
    remark: str = ""  # why some are missing


@dataclass
class TensorFigures:
    """What a target tells of all the values of a tensor. A trace does not store it."""

    nans: int
    infinities: int
    first_non_finite: int | None  # in row-major order
    least: Float  # this and the rest are of the finite values
    most: Float
    mean: Float
    norm: Float
    counts: Sequence[int]  # in bins of equal width, from `least` to `most`


@dataclass
class SavedTensor:
    """A tensor of this step that the user has pinned."""

    KIND: ClassVar[str] = "saved_tensor"

    item: StepItem
    values: FloatArray


@dataclass
class Note:
    """The user's bookmark on a step. A later one replaces it."""

    KIND: ClassVar[str] = "note"

    step: int
    text: str = ""
    is_removed: bool = False


@dataclass
class BranchName:
    """The user's name for the branch that starts with this step. It replaces the label, and any earlier name."""

    KIND: ClassVar[str] = "branch_name"

    name: str


@dataclass
class WeightPrint:
    """The fingerprint of a weight or a buffer. docs/trace-format.md has the formulas."""

    name: str
    shape: Shape
    dtype: str
    is_buffer: bool = False
    # [4, 16]: sums down its first columns, the same with signs, sums along its first rows, and those with signs. It is
    # absent for a tensor whose numbers are packed or cannot be read.
    sums: FloatArray = None
    mean: Float = None  # of those columns
    spread: Float = None  # their root mean square
    grain: Float = None  # the chance that two neighbouring values are equal, which is about its rounding error


@dataclass
class ModelContents:
    """What a model held at its first step, which is the one that this is attached to."""

    KIND: ClassVar[str] = "contents"

    step: int = 0
    config: dict[str, str] = field(default_factory=dict)  # as JSON, with the keys of inner objects joined by dots
    tokenizer: dict[str, str] = field(default_factory=dict)  # the stages of the one that the program used last
    chat_template: str = ""  # that tokenizer's
    weights: list[WeightPrint] = field(default_factory=list)


@dataclass
class Operation:
    """One call of torch, one node of a ggml graph, or a tensor whose making was not seen."""

    name: str  # empty for such a tensor
    inputs: Sequence[int] = ()  # indices of earlier operations
    scalars: Sequence[str] = ()  # its other arguments
    places: Sequence[SourcePlace] = ()  # the innermost first
    module: str = ""  # that was running, by its name in the outermost model
    weight: str = ""  # the name of the weight or buffer that it is
    dtype: str = ""
    is_data: bool = False  # it was computed from the model's input, as tables, masks and weights are not
    is_earlier: bool = False  # it was made before the step
    is_cut: bool = False  # `values` were chosen without knowing which of them matter
    values: FloatArray = None  # those of its result that the position depends on, without axes of length 1
    context: FloatArray = None  # all of its result, if that is more than those and is small
    makes_non_finite: bool = False  # its operands are finite there, and its result is not
    peak: Float | None = None  # then the largest of those results when it is computed in float32
    is_overwritten: bool = False  # it wrote in place, and another layer then made the same write
    node: str = ""  # its name in a ggml graph. Its `name` is then ggml's operation, in lower case
    backend: str = ""  # of ggml, that computed it
    follows: Sequence[str] = ()  # the operations between it and its `inputs`, whose results were not kept


@dataclass
class OperationSlice:
    """The operations that one value of one step depends on, in order. The last is that value."""

    KIND: ClassVar[str] = "operations"

    step: int = 0
    target: str = ""  # `input`, a `layer`'s output, the `logits`, or the `choice` of the next token
    layer: int = 0
    row: int = 0
    index: int = 0
    operations: list[Operation] = field(default_factory=list)
    numbers: Sequence[int] = ()  # the whole numbers that the step's caller passes, or has set on an argument


@dataclass
class WeightFile:
    """A file of tensors."""

    path: str
    weights: list[WeightPrint]  # eight-bit ones have the fingerprint of their raw values
    was_opened: bool  # while the program was recorded. Otherwise its model only names the file's folder
    places: Sequence[SourcePlace] = ()  # of the call that read it


@dataclass
class PartialLoad:
    """A call of `load_state_dict` that did not take all as it was given, or a call that gave buffers empty memory."""

    taken: int  # how many tensors it loaded
    skipped: list[str]  # the model's parameters that it left out, and that nothing has loaded or changed since
    dropped: list[WeightPrint]  # the tensors that it was given and had no place for
    places: Sequence[SourcePlace] = ()
    truncated: Sequence[str] = ()  # the model's integer tensors into which it copied fractions
    unwritten: Sequence[str] = ()  # the buffers that nothing has written since, even in the first step


@dataclass
class LostSetting:
    """A setting of config.json that the library has replaced, in all of the model or in some of its layers."""

    name: str
    stored: str
    used_name: str  # in the model's configuration
    used: str


@dataclass
class RowAlone:
    """A padded row of a batch, which its encoder encodes otherwise when it is given that row alone."""

    encoder: str  # its class
    padding: int  # how many positions
    distance: float  # at the real positions, over their norm
    is_of_padding: bool  # the row differs even without the other rows
    is_left_padded: bool
    part: str = ""  # the first whose output depends on the padding
    places: Sequence[SourcePlace] = ()


@dataclass
class PassFigures:
    """What a pass over one sequence gave."""

    layers: Sequence[int] = ()
    summaries: FloatArray = None  # [layers, positions, 5]
    logits: FloatArray = None  # [positions, tokens], of the same few tokens on both sides. NaN where there are none
    operations: OperationSlice | None = None  # where the two first seem to differ
    # These three are kept only if the two are different models, and seem to differ.
    model: ModelInfo | None = None
    weights: Sequence[WeightPrint] = ()
    config: dict[str, str] = field(default_factory=dict)


@dataclass
class PassPair:
    """The program's model and a witness, on the same tokens."""

    positions: list[int]  # in the sequence
    ours: PassFigures
    theirs: PassFigures
    dtype: str  # the coarsest that either computed in, or took its tables from
    checkpoint: str = ""  # that the witness loaded
    is_patched: bool = False  # the program's model is the library's too, with some of its code replaced


@dataclass
class LostMessage:
    """A message whose text a chat template did not write as it was given."""

    role: str
    text: str  # its beginning
    has_parts: bool  # its content is a list, and not a string
    is_quoted: bool  # the template wrote that list as Python prints it


@dataclass
class PromptText:
    """How a prompt's text became its ids. Only what is amiss is filled in, with a short part of each text."""

    places: Sequence[SourcePlace] = ()  # of the call of the tokenizer
    file: str = ""  # the tokenizer.json that it was held to
    text: str = ""  # as that file encodes and decodes it
    read_back: str = ""  # what the program's ids mean to that file
    own_stages: dict[str, str] = field(
        default_factory=dict
    )  # of the program's tokenizer, where they are not the file's
    stored_stages: dict[str, str] = field(default_factory=dict)
    is_other_tokenizer: bool = False  # the program's has another vocabulary
    garbled: str = ""  # a stretch of the text that is UTF-8 read as Latin-1 or Windows-1252
    repaired: str = ""
    cut_off: str = ""  # the end of a chat's text, which truncation removed
    lost: Sequence[LostMessage] = ()


@dataclass
class PrintedReply:
    """A reply that the program printed, but not as its tokens spell it."""

    text: str  # by the tokens
    printed: str
    # The mistake that turns the one into the other: `streamed`, `alone`, `spaced`, `spelled`, `cut` or `tidied`.
    mistake: str


@dataclass
class Testimony:
    """What one witness showed. It has at most the fields of its kind."""

    KIND: ClassVar[str] = "testimony"

    step: int
    witness: str
    row: int = 0
    problem: str = ""  # why it could not be heard
    is_required: bool = False  # the user named it, so the verdict is incomplete without it
    files: Sequence[WeightFile] = ()
    loads: Sequence[PartialLoad] = ()
    lost: Sequence[LostSetting] = ()
    passes: PassPair | None = None
    alone: RowAlone | None = None
    prompt: PromptText | None = None
    reply: PrintedReply | None = None
