-- Mixes a namespace into the ids that dedup keys stand for. Its only record is this function's
-- body, where every role can read it and no dump or TRUNCATE can part it from the ids.
DO $$
DECLARE
    namespace text := :namespace;
BEGIN
    EXECUTE format($function$
CREATE OR REPLACE FUNCTION outbox.derive_id(topic text, dedup_key text) RETURNS uuid
LANGUAGE plpgsql STABLE STRICT AS $body$
DECLARE
    namespace bytea := decode(%L, 'hex');
    digest bytea := substr(sha256(namespace || convert_to(topic, 'UTF8') || decode('00', 'hex') || convert_to(dedup_key, 'UTF8')), 1, 16);
BEGIN
    digest := set_byte(digest, 6, (get_byte(digest, 6) & 15) | 128);
    digest := set_byte(digest, 8, (get_byte(digest, 8) & 63) | 128);
    RETURN encode(digest, 'hex')::uuid;
END
$body$ $function$, coalesce(encode(convert_to(nullif(namespace, ''), 'UTF8'), 'hex') || '00', ''));
END
$$;
