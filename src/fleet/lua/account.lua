-- Makes an entry's tokens last as long as it does, and keeps all that is stored within a budget by evicting what
-- expires soonest. Returns how many keys left the index, and those to delete, which may be in other Cluster slots.
-- KEYS: index, total, tokens... ARGV: entry or '', its size, ttl in ms, budget, a new token's ttl. Sizes are in blocks.
local index, total = KEYS[1], KEYS[2]
local BLOCKS, TOKEN_SIZE = 2 ^ 21, 2
local now, ttl, new_life = tonumber(redis.call('TIME')[1]), tonumber(ARGV[3]), tonumber(ARGV[5])
local before = tonumber(redis.call('GET', total)) or 0
local used, longest = redis.call('EXISTS', index) == 1 and before or 0, 0

-- A score holds the second of expiry, and the size below it.
local function record(key, size, life)
  used = used + size - (tonumber(redis.call('ZSCORE', index, key)) or 0) % BLOCKS
  longest = math.max(longest, life)
  redis.call('ZADD', index, string.format('%.0f', (now + math.ceil(life / 1000)) * BLOCKS + size), key)
end

if ARGV[1] ~= '' then record(ARGV[1], math.min(tonumber(ARGV[2]), BLOCKS - 1), ttl) end
for i = 3, #KEYS do
  local left = redis.call('PTTL', KEYS[i])
  -- A token with more time left than a new one has is already in the index.
  if left >= 0 and (left < ttl or left <= new_life) then
    if left < ttl then
      -- With a second to spare, a token that many entries share is extended once a second and not by each.
      left = ttl + 1000
      redis.call('PEXPIRE', KEYS[i], left)
    end
    -- It goes behind its entries, all of which its eviction would invalidate.
    record(KEYS[i], TOKEN_SIZE, left + 2000)
  end
end

local count, doomed = 0, {}
for _ = 1, 256 + #KEYS do
  local first = redis.call('ZRANGE', index, 0, 0, 'WITHSCORES')
  local expired = first[1] and tonumber(first[2]) < now * BLOCKS
  if not first[1] or not (expired or used > tonumber(ARGV[4])) then break end
  redis.call('ZREM', index, first[1])
  count, used = count + 1, used - tonumber(first[2]) % BLOCKS
  -- An entry that was retired is still there. A token that expired is not, unless a fill has just made it anew.
  if not expired or first[1]:sub(-1) == '}' then doomed[#doomed + 1] = first[1] end
end

if longest > 0 or used ~= before then
  longest = math.max(redis.call('PTTL', index), longest, 1)
  redis.call('PEXPIRE', index, longest)
  redis.call('SET', total, string.format('%.0f', math.max(used, 0)), 'PX', longest)
end
return {count, doomed}
