//! Whether a Redis does all that seawall asks of it. Each command is tried, in a way that stores nothing.

use std::time::Duration;

use futures_util::future::join_all;
use redis::{Cmd, RedisError, RedisResult};

use super::link::has_code;
use super::{Address, Connection, Fleet, Keys, chain, within};

const PATIENCE: Duration = Duration::from_secs(5);
/// How long an instance must have been in trouble before it tries the commands again.
const TROUBLE: Duration = Duration::from_secs(1);

/// Those that seawall and its scripts send. `KEY` does not exist, and none of them makes it.
const COMMANDS: &str = "DEL KEY, EXISTS KEY, EXPIRE KEY 1, PEXPIRE KEY 1, PTTL KEY, TIME, \
    GET KEY, MGET KEY, SET KEY 1 XX, GETRANGE KEY 0 1, SETRANGE KEY 0 EMPTY, STRLEN KEY, \
    HGET KEY a, HMGET KEY a, HEXISTS KEY a, HLEN KEY, XADD KEY NOMKSTREAM * a 1, XREAD STREAMS KEY 0, \
    ZADD KEY XX 1 a, ZREM KEY a, ZSCORE KEY a, ZRANGE KEY 0 0, ZSCAN KEY 0, \
    ZREMRANGEBYSCORE KEY 0 0, ZREMRANGEBYRANK KEY 0 0";

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// It will not mend by itself.
    #[error("{0}")]
    Refused(String),
    #[error("{0} failed: {1}")]
    Failed(String, RedisError),
}

impl Failure {
    fn new(step: &str, error: RedisError, redis: &Connection, keys: &Keys) -> Self {
        if has_code(&error, &["MOVED", "CROSSSLOT"]) && matches!(redis, Connection::Single(_)) {
            Self::Refused(
                "it is a node of a Redis Cluster. List it in redis.cluster, in place of redis.url".into(),
            )
        } else if has_code(&error, &["NOPERM", "ERR"]) {
            let needs = format!("~{0}:* &{0}:* +@all -@dangerous -@admin +info", keys.name());
            Self::Refused(format!(
                "it refuses {step} ({error}). It must be Redis 7 or Valkey, and the user needs {needs}"
            ))
        } else {
            Self::Failed(step.into(), error)
        }
    }

    /// A full Redis still carries the chain, and serves what it has.
    pub fn is_full(&self) -> bool {
        matches!(self, Self::Failed(_, error) if has_code(error, &["OOM"]))
    }
}

/// It has a connection of its own, since it subscribes.
pub async fn run(address: &Address, keys: &Keys) -> Result<(), Failure> {
    let connected = within(PATIENCE, address.connect()).await;
    let redis = connected.map_err(|error| Failure::Failed("connecting".into(), error))?;
    let key = keys.control(&format!("trial:{:x}", fastrand::u64(..)));
    let channels = ["leader", "filled"].map(|name| keys.channel(name));

    let word = |word| match word {
        "KEY" => key.as_str(),
        "EMPTY" => "",
        word => word,
    };
    let mut commands: Vec<Vec<&str>> =
        COMMANDS.split(", ").map(|it| it.split(' ').map(word).collect()).collect();
    // Keys in different slots, which only a client that knows of the Cluster can delete together.
    let entry = keys.hashed("e", key.as_bytes());
    commands.push(vec!["UNLINK", &key, &entry]);
    // Instances ignore an empty message.
    commands.extend(channels.iter().map(|channel| vec!["PUBLISH", channel, ""]));
    commands.push(vec!["SCRIPT", "LOAD", chain::HEAD_SCRIPT]);
    let send = async |words: &Vec<_>| {
        (words[0], within(PATIENCE, Cmd::new().arg(words).exec_async(&mut redis.clone())).await)
    };
    let mut results = join_all(commands.iter().map(send)).await;

    results.push(("EVALSHA", within(PATIENCE, chain::read_head(redis.clone(), keys)).await.map(drop)));
    // This makes a key, so it is tried only if the key can be deleted.
    if results[0].1.is_ok() {
        results
            .push(("a MULTI with HSET and RENAME", within(PATIENCE, transaction(redis.clone(), &key)).await));
    }
    for channel in &channels {
        results.push(("SUBSCRIBE", within(PATIENCE, redis.clone().subscribe(channel)).await));
    }
    let failures =
        results.into_iter().filter_map(|(step, it)| Some(Failure::new(step, it.err()?, &redis, keys)));
    failures
        .min_by_key(|failure| (!matches!(failure, Failure::Refused(_)), failure.is_full()))
        .map_or(Ok(()), Err)
}

async fn transaction(mut redis: Connection, key: &str) -> RedisResult<()> {
    // The client library can lose its connection over a MULTI that is refused, so Redis is asked first.
    let may = "return redis.acl_check_cmd('MULTI') and redis.acl_check_cmd('EXEC')
               or redis.error_reply('NOPERM the user may not run MULTI and EXEC')";
    redis::Script::new(may).key(key).invoke_async::<()>(&mut redis).await?;
    let mut pipe = redis::pipe();
    pipe.atomic().cmd("HSET").arg((key, "a", 1)).cmd("RENAME").arg((key, key)).cmd("DEL").arg(key);
    pipe.exec_async(&mut redis).await
}

/// Returns what Redis refuses, once it does. It looks at the start and then only while something is wrong.
pub async fn until_refused(fleet: &Fleet) -> String {
    loop {
        let failures = fleet.store.gate.health().1;
        if let Err(Failure::Refused(why)) = run(&fleet.address, &fleet.keys).await {
            return why;
        }
        loop {
            tokio::time::sleep(TROUBLE).await;
            let behind_since =
                fleet.standing.lock().unrecorded_since.min(fleet.feed.barriers.progress.barrier.get());
            if behind_since.elapsed() > TROUBLE || fleet.store.gate.health().1 != failures {
                break;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_command_of_every_script_is_tried() {
        let tried = format!("{}, HSET, RENAME, PUBLISH", super::COMMANDS);
        let tried: Vec<_> = tried.split(", ").filter_map(|command| command.split(' ').next()).collect();
        let folders = ["src/fleet/lua", "src/limit"].map(|folder| std::fs::read_dir(folder).unwrap());
        let paths = folders.into_iter().flatten().map(|file| file.unwrap().path());
        let scripts = paths.filter(|path| path.extension().is_some_and(|it| it == "lua"));
        let text: String = scripts.map(|path| std::fs::read_to_string(path).unwrap()).collect();
        let called: Vec<_> =
            text.split("call('").skip(1).filter_map(|rest| rest.split('\'').next()).collect();
        assert!(called.contains(&"XADD"));
        assert_eq!(called.iter().find(|command| !tried.contains(command)), None);
    }
}
