/** Spells the name of an outbox's schema so that neither SQL nor a library that looks for placeholders sees more than a name. */
export function identifier(schema: unknown): string {
  if (schema == null) return "outbox";
  if (typeof schema !== "string" || schema === "" || Buffer.byteLength(schema) > 63 || /[\p{Cc}\p{Cs}]/u.test(schema)) {
    throw new TypeError("schema must be a name of 1 to 63 bytes, with no control character");
  }
  const escaped = schema.replace(/[^\w .\u{a0}-\u{10ffff}-]/gu, (char) => "\\" + char.charCodeAt(0).toString(16).padStart(4, "0"));
  return escaped === schema ? `"${schema}"` : `U&"${escaped}"`;
}
