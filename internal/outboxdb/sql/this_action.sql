-- The id of the action that this transaction is a part of, or NULL for a repeat.
nullif(current_setting('relay.action', true), '')::bigint
