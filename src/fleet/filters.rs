//! Passing a guard's filter from the leader, which scanned for it, to the followers.

use std::sync::Arc;
use std::time::Duration;

use redis::RedisResult;

use super::chain::Offer;
use super::keys::Keys;
use super::link::{Link, within};
use super::lock::millis;
use super::{CONTROL_TIMEOUT, Fleet};
use crate::guard::{Filter, Guard};

const PART: usize = 256 * 1024;
const LIFETIME: Duration = Duration::from_secs(60);
const PASSING: Duration = Duration::from_secs(1);
/// How long a follower waits for one part to be uploaded.
const PATIENCE: Duration = Duration::from_secs(3);

/// Copies the filter now, and uploads it in the background on a connection of its own.
pub fn upload(fleet: &Fleet, guard: &Guard) -> Option<Offer> {
    let (bytes, build) = guard.export()?;
    let offer = Offer { shape: guard.id, build, id: fastrand::u64(..), parts: bytes.len().div_ceil(PART) };
    let (link, keys) = (Link::new(&fleet.address), fleet.keys.clone());
    let at_once = (fleet.store.transit_budget() / PART as u64).clamp(1, offer.parts.max(1) as u64) as usize;
    tokio::spawn(async move {
        if let Err(error) = write(&link, &keys, offer, &bytes, at_once).await {
            tracing::debug!("cannot share a guard's filter: {error}");
        }
    });
    Some(offer)
}

/// A filter that Redis has no room for passes through it a few parts at a time.
async fn write(link: &Link, keys: &Keys, offer: Offer, bytes: &[u8], at_once: usize) -> RedisResult<()> {
    let is_passing = at_once < offer.parts;
    for (index, part) in bytes.chunks(PART).enumerate() {
        let mut set = redis::cmd("SET");
        set.arg(keys.filter_part(offer.shape, index)).arg([&offer.id.to_le_bytes(), part].concat());
        set.arg("PX").arg(millis(if is_passing { PASSING } else { LIFETIME }));
        link.run(CONTROL_TIMEOUT, async |mut redis| set.exec_async(&mut redis).await).await?;
        if is_passing {
            tokio::time::sleep(PASSING / at_once as u32).await;
        }
    }
    Ok(())
}

/// Takes up an offer. Call it in stream order: the keys of all later records are added to the copy.
pub fn download(fleet: &Fleet, offer: Offer) {
    let wanted = |guard: &Arc<Guard>| guard.build() != Some(offer.build) && !guard.is_preparing();
    let guard = fleet.guards.get(offer.shape).filter(wanted);
    let Some(preparation) = guard.and_then(|guard| guard.prepare()) else { return };
    let (link, keys) = (Link::new(&fleet.address), fleet.keys.clone());
    tokio::spawn(async move {
        if let Some(filter) = read(&link, &keys, offer).await.ok().and_then(Filter::decode) {
            preparation.install(filter, offer.build);
        }
    });
}

async fn read(link: &Link, keys: &Keys, offer: Offer) -> RedisResult<Vec<u8>> {
    let mut bytes = Vec::new();
    for index in 0..offer.parts {
        let mut get = redis::cmd("GET");
        get.arg(keys.filter_part(offer.shape, index));
        let part = async {
            loop {
                let part: Option<Vec<u8>> =
                    link.run(CONTROL_TIMEOUT, async |mut redis| get.query_async(&mut redis).await).await?;
                match part.filter(|part| part.starts_with(&offer.id.to_le_bytes())) {
                    Some(part) => return Ok(part),
                    None => tokio::time::sleep(Duration::from_millis(20)).await,
                }
            }
        };
        bytes.extend_from_slice(&within(PATIENCE, part).await?[8..]);
    }
    Ok(bytes)
}
