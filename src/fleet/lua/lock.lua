-- Takes the fill lock, unless the entry has been replaced since the caller read it.
-- KEYS: entry, lock. ARGV: the id of the entry that was read or '', owner, lease.
if redis.call('GETRANGE', KEYS[1], 0, 7) ~= ARGV[1] then return 'replaced' end
if redis.call('SET', KEYS[2], ARGV[2], 'NX', 'PX', ARGV[3]) then return 'won' end
-- The last holder had nothing to store, and the next would hardly do better.
if redis.call('STRLEN', KEYS[2]) == 0 then return 'alone' end
-- A byte after the owner tells it that somebody wants waking.
redis.call('SETRANGE', KEYS[2], 8, '!')
return 'busy'
