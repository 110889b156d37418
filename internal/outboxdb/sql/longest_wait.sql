-- The time from the earliest "since", which may be absent or infinite.
now() - greatest(least(min(since), now()), 'epoch')
