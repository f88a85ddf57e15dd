-- Sends a message to the leader, if that is still the one whom the sender follows.
-- KEYS: head, a key that does not exist. ARGV: term, channel, message.
-- A replica takes a PUBLISH and passes it to no primary. The DEL makes it refuse.
redis.call('DEL', KEYS[2])
local head = redis.call('GET', KEYS[1]) or ''
if head:match('^%d+') == ARGV[1] then redis.call('PUBLISH', ARGV[2], ARGV[3]) end
