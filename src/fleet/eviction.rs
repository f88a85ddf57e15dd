//! Taking the slot from a leader that is frozen or cut off from Redis, and from no other.
//!
//! A leader that works well with another Redis is just as silent in this one. If it were evicted, its fleet would
//! evict ours in turn, for ever. So a walsender is ended only if it signed this Redis's chain, or if its instance says
//! through Postgres that it has no Redis.

use std::time::Duration;

use sqlx::{Connection, PgConnection};

use super::Fleet;
use crate::feed::SlotState;
use crate::postgres::{Problem, bounded};

/// How long an instance may hold the slot without reaching Redis, while others can.
pub const EVICT_AFTER: Duration = Duration::from_secs(3);
const CUT_OFF_AFTER: Duration = Duration::from_millis(500);

/// The walsender that streams from the fleet's slot.
pub struct Holder {
    pub pid: i32,
    pub leads_elsewhere: bool,
    sql: PgConnection,
}

impl Holder {
    pub async fn find(fleet: &Fleet) -> Result<Option<Self>, Problem> {
        let settings = fleet.feed.settings();
        let mut sql = settings.database.connect().await?;
        let slot = SlotState::read(&mut sql, &settings.slot).await?;
        let Some(pid) = slot.and_then(|slot| slot.streamer()) else { return Ok(None) };
        let notice =
            sqlx::query("select from pg_stat_activity where application_name = $1").bind(notice(pid));
        let is_cut_off = bounded(notice.fetch_optional(&mut sql)).await?.is_some();
        let is_ours = fleet.source.trusted().is_some_and(|leader| leader.walsender == pid);
        Ok(Some(Self { pid, leads_elsewhere: !is_ours && !is_cut_off, sql }))
    }

    pub async fn evict(&mut self, fleet: &Fleet) -> Result<(), Problem> {
        tracing::warn!(pid = self.pid, "the leader is silent, so its stream is being ended");
        let terminate = sqlx::query(
            "select pg_terminate_backend(active_pid) from pg_replication_slots
             where slot_name = $1::name and active_pid = $2",
        );
        let terminate = terminate.bind(&fleet.feed.settings().slot).bind(self.pid);
        bounded(terminate.execute(&mut self.sql)).await.map(drop)
    }
}

/// The `application_name` by which a leader says that it has no Redis. Every role can read it.
fn notice(walsender: i32) -> String {
    format!("seawall: walsender {walsender} has no Redis")
}

/// Keeps a session with that name open whenever this leader's batches do not reach Redis.
pub async fn announce_when_cut_off(fleet: &Fleet, walsender: i32) -> ! {
    let stays_cut_off = async || {
        tokio::time::sleep(CUT_OFF_AFTER).await;
        let standing = *fleet.standing.lock();
        standing.head.is_none() || standing.unrecorded_since.elapsed() > CUT_OFF_AFTER
    };
    let announce = async || {
        let mut sql = fleet.feed.settings().database.connect().await?;
        let rename = sqlx::query("select set_config('application_name', $1, false)").bind(notice(walsender));
        bounded(rename.execute(&mut sql)).await?;
        while stays_cut_off().await {
            bounded(sql.ping()).await?;
        }
        bounded(sql.close()).await
    };
    loop {
        if stays_cut_off().await
            && let Err(problem) = announce().await
        {
            tracing::debug!("cannot tell the other instances that this one has no Redis: {problem}");
        }
    }
}
