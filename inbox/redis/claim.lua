-- One message's claim: a hash with either done and digest, or owner, until and
-- crashes. It touches one key, so it runs in any slot of a cluster. Each step
-- can be repeated, because a client sends a command again when a reply is lost.
local key, step, owner, digest = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
local lease, retention = tonumber(ARGV[4]), tonumber(ARGV[5])
local sent, alone, forced = tonumber(ARGV[6]), ARGV[7] == '1', ARGV[8] == '1'

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local done, seen, holder, deadline, crashes = unpack(redis.call('HMGET', key, 'done', 'digest', 'owner', 'until', 'crashes'))
crashes = tonumber(crashes) or 0

local function hold()
  redis.call('HSET', key, 'owner', owner, 'until', now + lease, 'crashes', crashes)
  redis.call('PEXPIRE', key, retention)
  return 'held'
end

if step == 'renew' then
  return holder == owner and hold() or 'lost'
elseif step == 'release' then
  if holder == owner then redis.call('DEL', key) end
  return 'released'
elseif step == 'finish' then
  -- The effect has happened, whoever holds the lease by now.
  if not done then
    redis.call('DEL', key)
    redis.call('HSET', key, 'done', 1, 'digest', digest)
    -- A producer's fast clock must not make the mark expire while its message looks young.
    redis.call('PEXPIRE', key, retention + math.max(0, (sent or now) - now))
  end
  return 'done'
end

if done then
  return (digest == '' or seen == '' or seen == digest) and 'done' or 'conflict'
elseif holder == owner then
  return hold()
elseif holder and tonumber(deadline) > now then
  return 'busy'
elseif sent and not forced and sent <= now - retention then
  return 'too_old'
elseif holder then
  -- The last owner never came back. From here on the message runs with no
  -- other beside it, so that only it is to blame for another crash.
  if not alone then return 'suspect' end
  crashes = crashes + 1
  if crashes >= 3 and not forced then return 'crashed' end
end
return hold()
