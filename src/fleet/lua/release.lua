-- Releases the lock, stores the entry if there is one, and wakes waiters. Whoever has lost the lock does none of it.
-- KEYS: entry, lock. ARGV: owner, channel, entry or '', ttl, how long to say so if nothing is stored or 0.
local lock = redis.call('GET', KEYS[2])
if not lock or lock:sub(1, 8) ~= ARGV[1] then return 0 end
-- This goes first, so that it is refused when memory is full.
local stored = ARGV[3] ~= '' and redis.pcall('SET', KEYS[1], ARGV[3], 'PX', ARGV[4]).ok
redis.call('DEL', KEYS[2])
if #lock > 8 then
  -- A lock with no owner tells waiters to fetch for themselves. Unlike a message, it cannot be missed.
  if not stored and ARGV[5] ~= '0' then redis.pcall('SET', KEYS[2], '', 'PX', ARGV[5]) end
  redis.call('PUBLISH', ARGV[2], KEYS[1])
end
return 1
