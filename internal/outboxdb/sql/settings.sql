-- Begins every transaction. $1 is how long the server waits for a statement, or for the next one.
--
-- A queue's statistics are nearly always wrong: it is empty when analysed and
-- full when it matters. These settings leave the planner only the ordered
-- index scans that the statements here are written for. For the same reason
-- some conditions read status || '': no index can serve that, so the planner
-- cannot prefer a partial index to the primary key.
SELECT set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
       set_config('enable_sort', 'off', true), set_config('jit', 'off', true),
       set_config('max_parallel_workers_per_gather', '0', true),
       set_config('plan_cache_mode', 'force_generic_plan', true),
       set_config('statement_timeout', $1, true), set_config('idle_in_transaction_session_timeout', $1, true)
