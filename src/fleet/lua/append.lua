-- Deletes a batch's tokens and appends it to the stream, all or nothing, if the chain is where the leader left it.
-- KEYS: head, state, stream, tokens...
-- ARGV: expected head, new head, record, position, plan or '', stream length, ttl, signature.
local head, state, stream = KEYS[1], KEYS[2], KEYS[3]
local at = redis.call('GET', head) or ''
if at == ARGV[2] then return 1 end -- the reply to an earlier try was lost
if at ~= ARGV[1] or (ARGV[5] == '' and redis.call('HEXISTS', state, 'plan') == 0) then return 0 end

-- Redis lets a script that has already written go on when memory is full, and DEL is never refused.
redis.call('DEL', head, unpack(KEYS, 4))
local id = redis.call('XADD', stream, 'MAXLEN', '~', ARGV[6], '*', 'after', at, 'head', ARGV[2], 'record', ARGV[3])
redis.call('HSET', state, 'id', id, 'position', ARGV[4])
if ARGV[5] ~= '' then redis.call('HSET', state, 'plan', ARGV[5], 'signature', ARGV[8]) end
redis.call('SET', head, ARGV[2], 'PX', ARGV[7])
redis.call('PEXPIRE', state, ARGV[7])
redis.call('PEXPIRE', stream, ARGV[7])
return 1
