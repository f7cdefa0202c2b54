CREATE TABLE jobs (
    id INTEGER PRIMARY KEY,
    uid TEXT NOT NULL UNIQUE,
    name TEXT NOT NULL,
    -- Where the job's controller runs.
    host TEXT NOT NULL,
    -- JSON of `Summary`.
    summary TEXT NOT NULL,
    -- The state of a `LaunchedJob` or a `Job`, from which a controller resumes. NULL once the job is over.
    state TEXT,
    -- It belongs to the home's server, and not to a foreground command. 2 is a copy of a cluster's,
    -- and 3 runs on Slurm.
    served INTEGER NOT NULL DEFAULT 0,
    -- When it is to be deleted, in milliseconds since the Unix epoch.
    expires_at INTEGER,
    log_bytes INTEGER NOT NULL DEFAULT 0,
    logs_pruned INTEGER NOT NULL DEFAULT 0
) STRICT;

CREATE INDEX jobs_by_name ON jobs (name);
CREATE INDEX live_jobs ON jobs (name) WHERE state IS NOT NULL;
CREATE INDEX expiring_jobs ON jobs (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX jobs_with_logs ON jobs (id, uid, log_bytes) WHERE log_bytes > 0;

CREATE TABLE attempts (
    job TEXT NOT NULL,
    attempt INTEGER NOT NULL,
    -- JSON of `Attempt`.
    record TEXT NOT NULL,
    PRIMARY KEY (job, attempt)
) STRICT, WITHOUT ROWID;

CREATE TABLE incidents (
    job TEXT NOT NULL,
    number INTEGER NOT NULL,
    -- JSON of `Incident`.
    record TEXT NOT NULL,
    PRIMARY KEY (job, number)
) STRICT, WITHOUT ROWID;

CREATE TABLE tokens (
    -- SHA-256, in hexadecimal.
    hash TEXT PRIMARY KEY,
    -- JSON of `Token`.
    record TEXT NOT NULL
) STRICT, WITHOUT ROWID;

CREATE TABLE health (
    node TEXT NOT NULL,
    -- Empty for the node itself.
    device TEXT NOT NULL,
    -- JSON of `Health`.
    record TEXT NOT NULL,
    PRIMARY KEY (node, device)
) STRICT, WITHOUT ROWID;
