-- The pods of a submitted job that have finished. Its summary lists only the others, so that what is
-- written for one pod does not grow with their number.
CREATE TABLE pods (
    job TEXT NOT NULL,
    task INTEGER NOT NULL,
    replica INTEGER NOT NULL,
    -- JSON of `PodSummary`.
    record TEXT NOT NULL,
    PRIMARY KEY (job, task, replica)
) STRICT, WITHOUT ROWID;

-- In version 1, only its evidence told that an incident was the end of an allocation on Slurm.
UPDATE incidents SET record = json_set(record, '$.allocation', ended.allocation)
FROM (
    SELECT job, number, row_number() OVER (PARTITION BY job ORDER BY number) AS allocation
    FROM incidents
    WHERE CASE WHEN json_valid(record) THEN
        record ->> 'evidence' GLOB 'allocation *' AND record ->> 'rank' IS NULL AND record ->> 'task' IS NULL
    END
) AS ended
WHERE (incidents.job, incidents.number) = (ended.job, ended.number);
