-- What each incident has cost, with one row for each of its nodes. A row outlives its job.
CREATE TABLE losses (
    -- When the fault began, in milliseconds since the Unix epoch.
    at INTEGER NOT NULL,
    job TEXT NOT NULL,
    number INTEGER NOT NULL,
    -- Empty if the incident names none. The same goes for the queue.
    node TEXT NOT NULL,
    -- 1 in one row of each incident.
    is_first INTEGER NOT NULL,
    queue TEXT NOT NULL,
    kind TEXT NOT NULL,
    class TEXT NOT NULL,
    -- The node's share.
    down_ms INTEGER NOT NULL,
    gpu_ms INTEGER NOT NULL,
    PRIMARY KEY (at, job, number, node)
) STRICT, WITHOUT ROWID;

CREATE INDEX losses_by_incident ON losses (job, number);
CREATE INDEX losses_by_node ON losses (node, at);

CREATE VIEW incident_losses AS
SELECT record ->> 'at_ms' AS at, job, number, place.value AS node, place.key = 0,
       coalesce((SELECT iif(json_valid(summary), summary ->> 'queue', NULL) FROM jobs WHERE uid = job), ''),
       record ->> 'kind',
       -- A task that asks to be tried again says nothing about its node.
       iif(record ->> 'task' IS NOT NULL AND record ->> 'kind' = 'exit' AND record ->> 'class' = 'transient',
           'user', record ->> 'class'),
       coalesce(record ->> 'downtime_ms', 0) / max(json_array_length(record, '$.nodes'), 1),
       coalesce(record ->> 'lost_gpu_ms', 0) / max(json_array_length(record, '$.nodes'), 1)
FROM incidents, json_each(CASE
    WHEN NOT json_valid(record) OR record ->> 'part_of' IS NOT NULL THEN '[]'
    WHEN json_array_length(record, '$.nodes') > 0 THEN record -> 'nodes'
    ELSE json_array(coalesce(record ->> 'node', ''))
END) AS place;

INSERT OR IGNORE INTO losses SELECT * FROM incident_losses;

-- A trigger also serves a process of an earlier version that is still running.
CREATE TRIGGER count_losses AFTER INSERT ON incidents BEGIN
    DELETE FROM losses WHERE (job, number) = (new.job, new.number);
    INSERT OR IGNORE INTO losses SELECT * FROM incident_losses WHERE job = new.job AND number = new.number;
END;
