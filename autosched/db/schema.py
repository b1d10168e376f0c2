"""Lists the steps that build the DB's format. docs/database.md describes each column."""

APPLICATION_ID = int.from_bytes(b"ASDB")

# Step N takes a file from format N to N + 1, and a new file runs them all. A released step
# never changes: add another.
MIGRATIONS: list[tuple[str, ...]] = [
    (
        """CREATE TABLE devices (
            id INTEGER PRIMARY KEY,
            name TEXT NOT NULL,
            arch TEXT NOT NULL,
            description TEXT NOT NULL,
            UNIQUE (name, arch))""",
        """CREATE TABLE runs (
            id INTEGER PRIMARY KEY,
            settings TEXT NOT NULL,
            host TEXT NOT NULL,
            pid INTEGER NOT NULL,
            process_started REAL NOT NULL,
            started REAL NOT NULL,
            finished REAL)""",
        """CREATE TABLE kernels (
            id INTEGER PRIMARY KEY,
            device_id INTEGER NOT NULL REFERENCES devices,
            threads INTEGER NOT NULL,
            workload TEXT NOT NULL,
            UNIQUE (device_id, threads, workload))""",
        """CREATE TABLE tasks (
            kernel_id INTEGER PRIMARY KEY REFERENCES kernels,
            run_id INTEGER NOT NULL REFERENCES runs,
            count INTEGER NOT NULL,
            budget INTEGER NOT NULL,
            status TEXT NOT NULL)""",
        """CREATE TABLE trials (
            id INTEGER PRIMARY KEY,
            kernel_id INTEGER NOT NULL REFERENCES kernels,
            run_id INTEGER REFERENCES runs,
            origin TEXT NOT NULL,
            template TEXT NOT NULL,
            template_version INTEGER NOT NULL,
            knobs TEXT NOT NULL,
            outcome TEXT NOT NULL,
            detail TEXT NOT NULL,
            time_ms REAL,
            anchor_ms REAL,
            ratio REAL,
            samples_ms TEXT NOT NULL,
            anchor_samples_ms TEXT NOT NULL,
            stages_ms TEXT NOT NULL,
            workspace_bytes INTEGER NOT NULL,
            cache_mode TEXT NOT NULL,
            tvm_version TEXT NOT NULL,
            created REAL NOT NULL)""",
        """CREATE INDEX trials_by_kernel
            ON trials (kernel_id, origin, template, template_version, outcome, ratio)""",
        """CREATE TABLE verdicts (
            id INTEGER PRIMARY KEY,
            kernel_id INTEGER NOT NULL REFERENCES kernels,
            run_id INTEGER REFERENCES runs,
            origin TEXT NOT NULL,
            template TEXT NOT NULL,
            template_version INTEGER NOT NULL,
            knobs TEXT NOT NULL,
            trials INTEGER NOT NULL,
            tuned_ms REAL NOT NULL,
            default_ms REAL,
            library TEXT NOT NULL,
            library_ms REAL,
            stages_ms TEXT NOT NULL,
            samples_ms TEXT NOT NULL,
            created REAL NOT NULL)""",
        "CREATE INDEX verdicts_by_kernel ON verdicts (kernel_id, origin)",
    ),
    (
        """CREATE TABLE decisions (
            device_id INTEGER NOT NULL REFERENCES devices,
            threads INTEGER NOT NULL,
            key TEXT NOT NULL,
            answer INTEGER NOT NULL,
            samples_ms TEXT NOT NULL,
            created REAL NOT NULL,
            PRIMARY KEY (device_id, threads, key))""",
    ),
    (
        "ALTER TABLE trials ADD COLUMN fingerprint INTEGER",
        """CREATE UNIQUE INDEX trials_by_fingerprint
            ON trials (kernel_id, fingerprint) WHERE fingerprint IS NOT NULL""",
        "ALTER TABLE verdicts ADD COLUMN portable TEXT",
        "ALTER TABLE verdicts ADD COLUMN portable_ms REAL",
    ),
    (
        "ALTER TABLE trials ADD COLUMN predicted_ratio REAL",
        "ALTER TABLE runs ADD COLUMN mlflow_run TEXT",
        """CREATE TABLE limits (
            device_id INTEGER NOT NULL REFERENCES devices,
            threads INTEGER NOT NULL,
            gflops REAL NOT NULL,
            memory_gb_per_s REAL NOT NULL,
            cache_gb_per_s REAL NOT NULL,
            PRIMARY KEY (device_id, threads))""",
    ),
    (
        "ALTER TABLE verdicts ADD COLUMN library_forms TEXT NOT NULL DEFAULT '[]'",
        """CREATE TABLE graphs (
            path TEXT NOT NULL,
            description TEXT NOT NULL,
            PRIMARY KEY (path, description))""",
    ),
    (
        "ALTER TABLE verdicts ADD COLUMN cache_mode TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE verdicts ADD COLUMN tvm_version TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE verdicts ADD COLUMN busy INTEGER NOT NULL DEFAULT 0",
        # An older verdict was timed as the last trial before it was.
        """UPDATE verdicts SET (cache_mode, tvm_version) = (
            SELECT coalesce(max(cache_mode), ''), coalesce(max(tvm_version), '') FROM (
                SELECT cache_mode, tvm_version FROM trials
                WHERE kernel_id = verdicts.kernel_id AND origin = verdicts.origin
                AND outcome = 'ok' AND created <= verdicts.created
                ORDER BY created DESC LIMIT 1))""",
        "ALTER TABLE verdicts ADD COLUMN stop_reason TEXT NOT NULL DEFAULT ''",
        # Trials are counted in one cache mode, which must not need their rows.
        "DROP INDEX trials_by_kernel",
        """CREATE INDEX trials_by_kernel ON trials
            (kernel_id, origin, template, template_version, outcome, ratio, cache_mode)""",
        "ALTER TABLE runs ADD COLUMN mlflow_store TEXT",
        """CREATE TABLE inputs (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            device_id INTEGER NOT NULL REFERENCES devices,
            threads INTEGER NOT NULL,
            path TEXT NOT NULL,
            path_from_db TEXT,
            shapes TEXT NOT NULL DEFAULT '',
            nnfusion INTEGER NOT NULL DEFAULT 0,
            digest TEXT NOT NULL,
            first_used REAL NOT NULL,
            last_used REAL NOT NULL)""",
        """CREATE TABLE input_kernels (
            input_id INTEGER NOT NULL REFERENCES inputs,
            workload TEXT NOT NULL,
            count INTEGER NOT NULL,
            nodes TEXT NOT NULL DEFAULT '[]',
            PRIMARY KEY (input_id, workload))""",
        # An older file names no input, but the tasks that a run left are that run's list.
        """INSERT INTO inputs (device_id, threads, path, digest, first_used, last_used)
            SELECT DISTINCT device_id, threads, '', host || ' ' || pid || ' ' || started,
                started, started
            FROM tasks JOIN kernels ON kernels.id = kernel_id JOIN runs ON runs.id = run_id
            ORDER BY started""",
        """INSERT INTO input_kernels (input_id, workload, count)
            SELECT inputs.id, workload, count
            FROM tasks JOIN kernels ON kernels.id = kernel_id JOIN runs ON runs.id = run_id
            JOIN inputs USING (device_id, threads)
            WHERE digest = host || ' ' || pid || ' ' || started ORDER BY kernel_id""",
    ),
    (
        """CREATE TABLE functions (
            workload TEXT NOT NULL,
            module TEXT NOT NULL,
            PRIMARY KEY (workload, module))""",
    ),
    (
        "ALTER TABLE verdicts ADD COLUMN bounded TEXT",
        "ALTER TABLE verdicts ADD COLUMN bounded_ms REAL",
        """CREATE TABLE requests (
            kernel_id INTEGER PRIMARY KEY REFERENCES kernels,
            expression TEXT NOT NULL,
            steps INTEGER NOT NULL,
            flops REAL NOT NULL,
            failure TEXT NOT NULL DEFAULT '')""",
    ),
]
