-- Moves keys to the front of the index, to be evicted first and to be gone in a few seconds. Returns how many it moved.
-- KEYS: index, tokens... ARGV: the seconds, then other keys, each with the score that it had when it was found dead.
local BLOCKS, life = 2 ^ 21, tonumber(ARGV[1])
local deadline, count = (tonumber(redis.call('TIME')[1]) + life) * BLOCKS, 0

-- A score that has changed means that the key was stored anew.
local function move(key, expected)
  local score = tonumber(redis.call('ZSCORE', KEYS[1], key))
  if not score or score ~= (expected or score) or score < deadline + BLOCKS then return false end
  redis.call('ZADD', KEYS[1], string.format('%.0f', deadline + score % BLOCKS), key)
  count = count + 1
  return true
end

for i = 2, #ARGV, 2 do move(ARGV[i], tonumber(ARGV[i + 1])) end
for i = 2, #KEYS do
  if move(KEYS[i]) then redis.call('EXPIRE', KEYS[i], life) end
end
return count
