//! seawall: an HTTP caching proxy that follows the Postgres write-ahead log.

pub mod admin;
pub mod cache;
pub mod check;
pub mod cli;
pub mod clock;
pub mod config;
pub mod demo;
pub mod feed;
pub mod fleet;
#[cfg(test)]
mod fuzz;
pub mod guard;
pub mod http;
pub mod init;
pub mod instance;
pub mod limit;
pub mod load;
mod net;
pub mod origin;
pub mod postgres;
pub mod proxy;
pub mod reload;
pub mod route;
pub mod server;
pub mod shadow;
pub mod sql;
pub mod traffic;
