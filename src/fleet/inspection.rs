//! What an instance would find in Redis, found without starting one or changing anything.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::link::Link;
use super::source::Source;
use super::{Address, Keys, Obstacle, Space, chain, trial};
use crate::config::{Config, Redis};
use crate::feed::fleet_slot;
use crate::postgres::Database;

const PATIENCE: Duration = Duration::from_secs(5);

pub struct Inspection {
    /// The quickest of a few.
    pub round_trip: Duration,
    pub space: Space,
    /// The other deployment that an instance would stay out for.
    pub obstacle: Option<Obstacle>,
}

/// Fails if Redis does not do all that seawall asks of it.
pub async fn inspect(config: &Config, redis: &Redis) -> Result<Inspection> {
    let address = Arc::new(Address::new(redis)?);
    let (keys, link) = (Keys::new(&config.name, address.database()), Link::new(&address));
    trial::run(&address, &keys).await?;
    let mut round_trip = Duration::MAX;
    for _ in 0..5 {
        round_trip = round_trip.min(link.probe(&keys.control("probe"), PATIENCE).await?);
    }
    let space = link.run(PATIENCE, Space::read).await?;
    Ok(Inspection { round_trip, space, obstacle: find_obstacle(config, &link, &keys).await })
}

/// `None` also if either server cannot say, which is reported by itself.
async fn find_obstacle(config: &Config, link: &Link, keys: &Keys) -> Option<Obstacle> {
    let database = Database::new(config.postgres.as_ref()?.url.expose()).ok()?;
    let source = Source::new(database.clone(), fleet_slot(&config.name, &database));
    let (_, holder) = source.ask().await.ok()?;
    let chain = link.run(PATIENCE, |redis| chain::read_head(redis, keys)).await.ok()?;
    if holder.is_none() && chain.head.is_none() {
        return None;
    }
    if chain::next_head(link, keys, &chain).await.ok()?.is_none() {
        return holder.map(|_| Obstacle::OtherRedis);
    }
    let chain = link.run(PATIENCE, |redis| chain::read_head(redis, keys)).await.ok()?;
    source.vet(&chain).await.ok()?.is_none().then_some(Obstacle::OtherDatabase)
}
