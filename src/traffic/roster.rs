//! The fleet's members in Redis: a key for each, which expires, and a capped list of those keys, all in one slot.

use std::sync::Arc;
use std::time::Duration;

use super::{Member, unix_time};
use crate::fleet::Fleet;

/// How long a member that has died stays on the list.
const KEEP: Duration = Duration::from_secs(60);
const MAX_MEMBERS: isize = 256;

pub struct Roster {
    fleet: Arc<Fleet>,
    id: u64,
}

impl Roster {
    pub fn new(fleet: Arc<Fleet>) -> Self {
        Self { fleet, id: fastrand::u64(..) }
    }

    /// The list's key and this member's, which change with the fleet's scope.
    fn keys(&self) -> (String, String) {
        // Instances of another release may encode a member otherwise. They leave each other out.
        let list = self.fleet.keys.hashed("members", b"1");
        let own = format!("{list}:{:x}", self.id);
        (list, own)
    }

    /// Each report replaces the last, so one that is lost costs nothing.
    pub async fn report(&self, member: &Member) {
        let Ok(encoded) = postcard::to_stdvec(member) else { return };
        let (now, keep) = (unix_time().as_secs(), KEEP.as_secs());
        let ((list, own), mut pipe) = (self.keys(), redis::pipe());
        pipe.cmd("SET").arg(&own).arg(encoded).arg("EX").arg(keep);
        pipe.cmd("ZADD").arg(&list).arg(now).arg(&own);
        // Generous, since the scores come from the members' own clocks.
        pipe.cmd("ZREMRANGEBYSCORE").arg(&list).arg(0).arg(now.saturating_sub(10 * keep));
        pipe.cmd("ZREMRANGEBYRANK").arg(&list).arg(0).arg(-1 - MAX_MEMBERS);
        pipe.cmd("EXPIRE").arg(&list).arg(keep);
        self.fleet.store.gate.eventually(async |mut redis| pipe.atomic().exec_async(&mut redis).await).await;
    }

    pub async fn leave(&self) {
        let mut delete = redis::cmd("DEL");
        let delete = delete.arg(self.keys().1);
        self.fleet.store.gate.quickly(async |mut redis| delete.exec_async(&mut redis).await).await;
    }

    /// With the time since each was heard. None while Redis cannot be used.
    pub async fn others(&self) -> Vec<(Member, Duration)> {
        let (list, own) = self.keys();
        let read = async |mut redis| {
            let mut all = redis::cmd("ZRANGE");
            let keys: Vec<String> = all.arg(&list).arg(0).arg(-1).query_async(&mut redis).await?;
            let mut pipe = redis::pipe();
            for key in keys.iter().filter(|key| **key != own) {
                pipe.cmd("GET").arg(key).cmd("PTTL").arg(key);
            }
            if pipe.is_empty() {
                return Ok(vec![]);
            }
            pipe.query_async::<Vec<(Option<Vec<u8>>, i64)>>(&mut redis).await
        };
        let decode = |(encoded, left): (Option<Vec<u8>>, i64)| {
            let left = Duration::from_millis(left.try_into().ok()?);
            Some((postcard::from_bytes(&encoded?).ok()?, KEEP.saturating_sub(left)))
        };
        let gate = &self.fleet.store.gate;
        if gate.health().0.is_some() {
            return vec![];
        }
        gate.eventually(read).await.into_iter().flatten().filter_map(decode).collect()
    }
}
