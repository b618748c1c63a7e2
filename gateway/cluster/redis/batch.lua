#!lua
-- All that one replica has to say to Redis at one moment, done atomically and on Redis's clock.
--
-- KEYS: the list of replicas. It tells a cluster the hash slot, which all the other keys share.
-- ARGV: the key prefix, the replica's id, the batch as MessagePack, then the values that it refers to.
-- With the first line, a Redis that is full or read-only refuses the whole script, never a part.
--
-- Under a `volatile-*` policy, a full Redis evicts any key that has an expiry. So only values, rates and
-- counts have one. Tables have none, and a replica's inbox and leases are deleted once it is dead.

local prefix, me = ARGV[1], ARGV[2]
local batch = cmsgpack.unpack(ARGV[3])
local clock = redis.call("TIME")
local now = clock[1] * 1000 + clock[2] / 1000
local KEEP_MS = 3600000
local LONGEST_MS = 3650 * 86400000

local replicas = KEYS[1]
local owners = prefix .. "owners" -- The replicas, dead or alive, that may have an inbox or leases.
local alive = {}
local names = redis.call("ZRANGEBYSCORE", replicas, now, "+inf")
for _, name in ipairs(names) do alive[name] = true end

local steps = {}

local function table_key(name)
  return prefix .. "table:" .. name
end

-- A lease is good for as long as its holder is alive.
function steps.claim(name)
  local key = prefix .. "lease:" .. name
  local holder = redis.call("GET", key)
  if holder and holder ~= me and alive[holder] then return holder end
  redis.call("SET", key, me)
  redis.call("SADD", prefix .. "leases-of:" .. me, name)
  redis.call("SADD", owners, me)
  return me
end

local function release(name, holder)
  local key = prefix .. "lease:" .. name
  redis.call("SREM", prefix .. "leases-of:" .. holder, name)
  return redis.call("GET", key) == holder and redis.call("DEL", key)
end

function steps.resign(name)
  return release(name, me)
end

local function clean_up_after(replica)
  for _, name in ipairs(redis.call("SMEMBERS", prefix .. "leases-of:" .. replica)) do release(name, replica) end
  redis.call("DEL", prefix .. "inbox:" .. replica, prefix .. "inbox-totals:" .. replica)
  redis.call("SREM", owners, replica)
end

-- Returns who was alive before. With no time to live, the replica leaves.
function steps.beat(ttl, tables)
  redis.call("ZADD", replicas, now + ttl, me)
  redis.call("ZREMRANGEBYSCORE", replicas, "-inf", now)
  alive[me] = ttl > 0
  for _, replica in ipairs(redis.call("SMEMBERS", owners)) do
    if not alive[replica] then clean_up_after(replica) end
  end
  -- Replicas of the first release give these keys an expiry.
  redis.call("PERSIST", replicas)
  for _, name in ipairs(tables) do redis.call("PERSIST", table_key(name)) end
  return names
end

-- Redis does not say how many bytes a list holds. So a second list has the running total of the bytes sent,
-- with an item for each message. Trimmed to the messages that still wait, its ends differ by their size.
-- Returns the latest total. An inbox that has overflowed is left one empty message.
local function open_inbox(inbox, totals)
  local waiting = redis.call("LLEN", inbox)
  redis.call("LTRIM", totals, -waiting - 1, -1)
  local latest = tonumber(redis.call("LINDEX", totals, -1))
  if latest and latest - redis.call("LINDEX", totals, 0) <= batch.max_inbox then return latest end
  if latest then
    redis.call("DEL", inbox, totals)
    redis.call("RPUSH", inbox, "")
  end
  redis.call("RPUSH", totals, 0)
  return 0
end

-- To one replica, or with no name to all the others.
local sent = {}
function steps.send(to, value)
  for _, name in ipairs(to == "" and names or { to }) do
    if name ~= me and alive[name] then
      local inbox, totals = prefix .. "inbox:" .. name, prefix .. "inbox-totals:" .. name
      if not sent[name] then
        sent[name] = open_inbox(inbox, totals)
        redis.call("SADD", owners, name)
      end
      sent[name] = sent[name] + #ARGV[value]
      redis.call("RPUSH", inbox, ARGV[value])
      redis.call("RPUSH", totals, sent[name])
    end
  end
  return true
end

-- Redis takes no time to live that Lua would write with an exponent.
local function whole(ms)
  return math.ceil(math.min(ms, LONGEST_MS))
end

local function value_key(namespace, name)
  return prefix .. "value:" .. #namespace .. ":" .. namespace .. ":" .. name
end

-- Pins are counted like concurrency slots. This batch's counts are newer than the stored ones.
local function is_pinned(name)
  local stated = batch.held["pinned/" .. name]
  if stated and stated > 0 then return true end
  for _, holder in ipairs(redis.call("HKEYS", prefix .. "held:pinned/" .. name)) do
    if alive[holder] and not (stated and holder == me) then return true end
  end
  return false
end

local function make_newest(index, name)
  local newest = redis.call("ZRANGE", index, -1, -1, "WITHSCORES")[2]
  redis.call("ZADD", index, math.max(now, (newest or 0) + 0.01), name)
end

-- The oldest names go, but never the newest, and pinned ones last. Pinned names that the search passes
-- move to the back, so that the next search need not pass them again.
local function choose_evicted(index, capacity)
  local size = redis.call("ZCARD", index)
  local excess, evicted, pinned = size - capacity, {}, {}
  local rank = 0
  while #evicted < excess and rank < size - 1 do
    local name = redis.call("ZRANGE", index, rank, rank)[1]
    table.insert(is_pinned(name) and pinned or evicted, name)
    rank = rank + 1
  end
  for _, name in ipairs(pinned) do
    if #evicted < excess then table.insert(evicted, name) else make_newest(index, name) end
  end
  return evicted
end

-- A sorted set lists a namespace's keys by age. Its key begins with "shelf:", as in the first release.
function steps.put(namespace, name, value, seconds, capacity, renew)
  local index, ttl = prefix .. "shelf:" .. namespace, whole(seconds * 1000)
  if not renew then
    redis.call("SET", value_key(namespace, name), ARGV[value], "PX", ttl)
  elseif redis.call("PEXPIRE", value_key(namespace, name), ttl) == 0 then
    return { name }
  end
  make_newest(index, name)
  if redis.call("PTTL", index) < ttl then redis.call("PEXPIRE", index, ttl) end
  local evicted = choose_evicted(index, capacity)
  for _, old in ipairs(evicted) do steps.delete(namespace, old) end
  return evicted
end

function steps.replace(namespace, name, old, value)
  local held = redis.call("GET", value_key(namespace, name))
  if not held or redis.sha1hex(held) ~= old then return false end
  redis.call("SET", value_key(namespace, name), ARGV[value], "KEEPTTL")
  return true
end

function steps.get(namespace, name)
  return redis.call("GET", value_key(namespace, name))
end

function steps.delete(namespace, name)
  redis.call("ZREM", prefix .. "shelf:" .. namespace, name)
  return redis.call("DEL", value_key(namespace, name))
end

-- The set has no expiry, so it is never evicted. Each use clears out the names whose time is over.
function steps.use_once(namespace, name, seconds, capacity)
  local key = prefix .. "used:" .. namespace
  redis.call("ZREMRANGEBYSCORE", key, "-inf", now)
  if redis.call("ZCARD", key) >= capacity then return false end
  return redis.call("ZADD", key, "NX", now + seconds * 1000, name) == 1
end

function steps.read(name, field, known)
  local value = redis.call("HGET", table_key(name), field)
  return value and redis.sha1hex(value) == known or value
end

function steps.swap(name, field, old, value)
  local key = table_key(name)
  local held = redis.call("HGET", key, field)
  if (held and redis.sha1hex(held) or "") ~= old then return false end
  if value == 0 then redis.call("HDEL", key, field) else redis.call("HSET", key, field, ARGV[value]) end
  return true
end

function steps.keys(name)
  return redis.call("HKEYS", table_key(name))
end

local results = {}
for position, step in ipairs(batch.steps) do
  results[position] = steps[step[1]](unpack(step, 2)) or false
end

-- Concurrency: each replica states how many it holds, so a lost reply or a dead replica leaks nothing.
local mine, others, refilled = batch.held, {}, {}

local function held_by_others(name)
  if not others[name] then
    local key = prefix .. "held:" .. name
    local fields = redis.call("HGETALL", key)
    others[name] = 0
    for at = 1, #fields, 2 do
      if fields[at] ~= me and alive[fields[at]] then
        others[name] = others[name] + fields[at + 1]
      elseif fields[at] ~= me then
        redis.call("HDEL", key, fields[at])
      end
    end
  end
  return others[name]
end

-- Rates: the generic cell rate algorithm, as in the memory store. This is a rate's backlog in ms.
local function backlog(name)
  refilled[name] = refilled[name] or math.max((redis.call("GET", prefix .. "rate:" .. name) or 0) - now, 0)
  return refilled[name]
end

local function acquire(rates, slots)
  for _, pair in ipairs(rates) do
    local name, count, ms = pair[1], pair[2][1], pair[2][2] * 1000
    local excess = backlog(name) + ms / count - ms
    if excess > 0.001 then return name, whole(excess) end
  end
  for _, pair in ipairs(slots) do
    local name = pair[1]
    if held_by_others(name) + (mine[name] or 0) >= pair[2] then return name, 1000 end
  end
  for _, pair in ipairs(rates) do refilled[pair[1]] = refilled[pair[1]] + pair[2][2] * 1000 / pair[2][1] end
  for _, pair in ipairs(slots) do mine[pair[1]] = (mine[pair[1]] or 0) + 1 end
end

local refused = {}
for number, limits in ipairs(batch.limit_sets) do
  local name, wait = acquire(limits[1], limits[2])
  if name then refused[#refused + 1] = { number - 1, name, wait } end
end

for name, ms in pairs(refilled) do
  if ms > 0 then
    redis.call("SET", prefix .. "rate:" .. name, string.format("%.4f", now + ms), "PX", whole(ms))
  end
end
for name, count in pairs(mine) do
  local key = prefix .. "held:" .. name
  if count > 0 then
    redis.call("HSET", key, me, count)
    redis.call("PEXPIRE", key, KEEP_MS)
  else
    redis.call("HDEL", key, me)
  end
end

return { results, refused }
