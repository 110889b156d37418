export { enqueue, type EnqueueOptions, type Properties } from "./enqueue.js";
export { PermanentError, TransactionError } from "./errors.js";
export type { Message } from "./message.js";
export type { Database, TransactionOf } from "./databases.js";
export { Worker, type Handler, type WorkerOptions } from "./worker.js";
