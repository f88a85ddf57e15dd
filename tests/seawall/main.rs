//! Scenarios on real Postgres, Redis and sockets, a module per topic.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod admin;
mod connecting;
mod consistency;
mod dashboard;
mod database;
mod demo;
mod deployment;
mod fleet;
mod fleet_faults;
mod fleet_memory;
mod fleet_neighbours;
mod fleet_unusable;
mod flights;
mod guard;
mod guard_answers;
pub mod harness;
mod history;
mod http;
mod invalidation;
mod key_types;
mod load;
mod migrations;
mod misconfigured;
mod overload;
mod pause;
mod privacy;
mod purge;
mod rate_limits;
mod recipes;
mod reference;
mod reload;
mod remove;
mod schema_changes;
mod servers;
mod setup;
mod shadow;
mod shared_fills;
mod splits;
mod sql_locks;
mod sql_routes;
mod sql_settings;
mod standbys;
mod volatility;
