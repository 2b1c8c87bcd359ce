-- The .gstrace format, for every writer. schema.py declares the JSON columns.
PRAGMA application_id = 1196643410; -- "GSTR"
PRAGMA user_version = 2;

-- One row: who wrote the trace, with which libraries and options.
CREATE TABLE session (
    info TEXT NOT NULL
);

-- A model's identity, layer table and placement.
CREATE TABLE models (
    id INTEGER PRIMARY KEY,
    info TEXT NOT NULL
);

-- The bytes of each token that the trace mentions, so that it reads without the tokenizer.
CREATE TABLE tokens (
    model INTEGER NOT NULL REFERENCES models,
    id INTEGER NOT NULL,
    bytes BLOB NOT NULL,
    PRIMARY KEY (model, id)
) WITHOUT ROWID;

-- A branch shares its parent's steps below first_step. Branch 0 has no parent.
CREATE TABLE branches (
    id INTEGER PRIMARY KEY,
    parent INTEGER REFERENCES branches,
    first_step INTEGER NOT NULL,
    label TEXT NOT NULL
);

-- The inputs, in order. Each was appended to its row just before the step that it names.
CREATE TABLE segments (
    id INTEGER PRIMARY KEY,
    branch INTEGER NOT NULL REFERENCES branches,
    step INTEGER NOT NULL,
    info TEXT NOT NULL,
    floats BLOB NOT NULL
);
CREATE INDEX segments_by_step ON segments (branch, step);

-- What a caller asked for, from the step that first served it. Its row is replaced when it returns.
CREATE TABLE requests (
    branch INTEGER NOT NULL REFERENCES branches,
    id INTEGER NOT NULL,
    step INTEGER NOT NULL,
    info TEXT NOT NULL,
    PRIMARY KEY (branch, id)
);

-- One small row a forward call: all that a timeline needs. The TEXT columns hold JSON arrays.
CREATE TABLE steps (
    id INTEGER PRIMARY KEY,
    branch INTEGER NOT NULL REFERENCES branches,
    step INTEGER NOT NULL,
    model INTEGER NOT NULL REFERENCES models,
    cache INTEGER,            -- steps that share a cache share this number; NULL without a cache
    row_count INTEGER NOT NULL,
    past INTEGER NOT NULL,    -- positions in the cache before the step
    fed INTEGER NOT NULL,     -- positions fed, padding included
    failed INTEGER NOT NULL,
    seconds REAL NOT NULL,
    origins TEXT NOT NULL,    -- a string a row, a letter for each position fed
    ids TEXT NOT NULL,        -- [rows, fed] or [rows, fed, codebooks]; -1 for an embedding row
    positions TEXT NOT NULL,  -- the position ids, in the shape that the model was given
    slots TEXT NOT NULL,      -- the cache slots that the step was told to write
    chosen TEXT NOT NULL,     -- a token a row, -1 where none was chosen or it is not known
    UNIQUE (branch, step)
);

-- The rest of a step, loaded on demand. The JSON points into floats, which are little-endian float32.
CREATE TABLE details (
    id INTEGER PRIMARY KEY REFERENCES steps,
    info TEXT NOT NULL,
    floats BLOB NOT NULL
);

-- What is not a step: a pinned tensor, stored findings, a reference's figures. Readers skip kinds that they do not know.
CREATE TABLE attachments (
    id INTEGER PRIMARY KEY,
    step_id INTEGER REFERENCES steps,
    kind TEXT NOT NULL,
    info TEXT NOT NULL,
    floats BLOB NOT NULL
);
CREATE INDEX attachments_by_step ON attachments (step_id);

-- One row, which a writer adds last. A trace without it was cut short, or is still being written.
CREATE TABLE ending (
    info TEXT NOT NULL
);
