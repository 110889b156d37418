-- The time in a destination's note of a sequence that went back: see setback.
to_timestamp(0) + generation * interval '1 microsecond'