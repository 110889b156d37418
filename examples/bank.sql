-- The tables of the bank program in java/.
CREATE TABLE deposits (
    reference text PRIMARY KEY,
    account   text NOT NULL,
    cents     integer NOT NULL
);

-- Nothing here is unique but seq: only the inbox keeps a deposit from being booked twice.
CREATE TABLE ledger (
    seq             bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    account         text NOT NULL,
    cents           integer NOT NULL,
    idempotency_key text NOT NULL
);
