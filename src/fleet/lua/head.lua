-- The head of the chain and the state that goes with it, as of one instant. KEYS: head, state.
return {redis.call('GET', KEYS[1]), unpack(redis.call('HMGET', KEYS[2], 'id', 'position', 'plan', 'signature'))}
