//! Where `postgres.url` leads, found without Postgres's help.
//!
//! The URL alone will not do. `localhost` is another server on each machine, and `db` in each environment.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64;

use super::chain::encode;
use crate::postgres::{Address, Database};

const LOOKUP_PATIENCE: Duration = Duration::from_secs(1);

/// A hash that is the same for two instances only if they would reach the same database. `None` if a host's name
/// does not resolve.
pub async fn of(database: &Database) -> Option<u64> {
    let (mut addresses, mut is_global) = (BTreeSet::new(), true);
    for host in database.hosts() {
        let found = tokio::time::timeout(LOOKUP_PATIENCE, host.addresses()).await.ok()?.ok()?;
        let found = found.into_iter().filter_map(|address| match address {
            Address::Tcp(address) => Some(address.ip()),
            Address::Unix(_) => None,
        });
        let found: Vec<_> = found.collect();
        is_global &= found.iter().any(|address| is_the_same_everywhere(&host.name, *address));
        addresses.extend(found);
    }
    let network = if is_global { None } else { Some(own_network()?) };
    Some(xxh3_64(&encode(&(database.hosts(), database.name(), addresses, network))))
}

/// Private addresses repeat from network to network, so it takes a full domain name to tell them apart. Container
/// runtimes give every machine the same one, such as `host.docker.internal`.
fn is_the_same_everywhere(host: &str, address: IpAddr) -> bool {
    let is_private = match address {
        IpAddr::V4(address) => address.is_private() || address.is_link_local(),
        IpAddr::V6(address) => address.is_unique_local() || address.is_unicast_link_local(),
    };
    let is_full_name = host.contains('.') && host.parse::<IpAddr>().is_err() && !host.starts_with("host.");
    !address.is_loopback() && !address.is_unspecified() && (is_full_name || !is_private)
}

/// The host's name, which containers may share, and on Linux the running kernel and the network namespace.
fn own_network() -> Option<Vec<u8>> {
    let system = nix::sys::utsname::uname().ok()?;
    let kernel = std::fs::read("/proc/sys/kernel/random/boot_id").ok();
    let namespace = std::fs::read_link("/proc/self/ns/net").ok();
    Some(encode(&(system.nodename().as_encoded_bytes(), kernel, namespace)))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_full_name_or_a_public_address_means_the_same_on_another_machine() {
        let is_global =
            |(host, address): (&str, &str)| super::is_the_same_everywhere(host, address.parse().unwrap());
        assert!(
            [("shop.rds.amazonaws.com", "172.31.0.2"), ("192.88.99.1", "192.88.99.1")]
                .into_iter()
                .all(is_global)
        );
        let local = [
            ("db", "172.18.0.2"),
            ("10.0.0.5", "10.0.0.5"),
            ("fd00::5", "fd00::5"),
            ("db.example.com", "127.0.0.1"),
            ("host.docker.internal", "192.168.65.254"),
        ];
        assert!(!local.into_iter().any(is_global));
    }
}
