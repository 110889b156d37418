/** A statement would not have committed or rolled back together with the caller's own work. */
export class TransactionError extends Error {
  override name = "TransactionError";
}

/** Thrown by a handler, parks the message without more attempts. */
export class PermanentError extends Error {
  override name = "PermanentError";
}
