//! Deleting all that a fleet has left in Redis.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use redis::Value;
use redis::cluster_routing::{MultipleNodeRoutingInfo, RoutingInfo, SingleNodeRoutingInfo};

use super::link::Link;
use super::{Address, Connection, Keys, chain, within};
use crate::config::Redis;

const PATIENCE: Duration = Duration::from_secs(10);

/// Returns how many keys there were, or `None` if it left them alone because a running fleet has this name.
pub async fn remove_keys(redis: &Redis, name: &str, dry_run: bool) -> Result<Option<usize>> {
    let address = Arc::new(Address::new(redis)?);
    let mut connection = within(PATIENCE, address.connect()).await?;
    // Where the chain cannot be read, no fleet can be running on it either.
    let keys = Keys::new(name, address.database());
    if let Ok(chain) = within(PATIENCE, chain::read_head(connection.clone(), &keys)).await
        && chain::next_head(&Link::new(&address), &keys, &chain).await?.is_some()
    {
        return Ok(None);
    }
    let mut count = 0;
    for master in masters(&mut connection).await? {
        let mut cursor = 0;
        loop {
            let (next, mut keys) = scan(&mut connection, master.as_ref(), cursor, name).await?;
            keys.retain(|key| Keys::is_one_of(name, key));
            count += keys.len();
            if !dry_run && !keys.is_empty() {
                // The cluster client splits it by slot.
                within(PATIENCE, redis::cmd("UNLINK").arg(keys).exec_async(&mut connection)).await?;
            }
            if next == 0 {
                break;
            }
            cursor = next;
        }
    }
    Ok(Some(count))
}

/// The way to each master of a cluster, or one `None` for a single server.
async fn masters(connection: &mut Connection) -> Result<Vec<Option<RoutingInfo>>> {
    let Connection::Cluster(cluster) = connection else { return Ok(vec![None]) };
    let everywhere = RoutingInfo::MultiNode((MultipleNodeRoutingInfo::AllMasters, None));
    let answers = within(PATIENCE, cluster.route_command(redis::cmd("PING"), everywhere)).await?;
    let by_address: Vec<(String, Value)> = redis::from_redis_value(answers)?;
    let route = |(address, _): (String, Value)| {
        let (host, port) = address.rsplit_once(':').context("a node has no port")?;
        let node = SingleNodeRoutingInfo::ByAddress { host: host.into(), port: port.parse()? };
        Ok(Some(RoutingInfo::SingleNode(node)))
    };
    by_address.into_iter().map(route).collect()
}

async fn scan(
    connection: &mut Connection,
    master: Option<&RoutingInfo>,
    cursor: u64,
    name: &str,
) -> Result<(u64, Vec<Vec<u8>>)> {
    let mut scan = redis::cmd("SCAN");
    scan.arg(cursor).arg("MATCH").arg(format!("{name}:v*")).arg("COUNT").arg(1000);
    let page = match (connection, master) {
        (Connection::Cluster(cluster), Some(master)) => {
            within(PATIENCE, cluster.route_command(scan, master.clone())).await?
        }
        (connection, _) => within(PATIENCE, scan.query_async(connection)).await?,
    };
    Ok(redis::from_redis_value(page)?)
}
