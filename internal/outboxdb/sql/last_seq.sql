-- The highest seq that the sequence has handed out.
CASE WHEN is_called THEN last_value ELSE last_value - 1 END