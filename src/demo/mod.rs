//! What `seawall demo` and the tests run on: throwaway Postgres and Redis servers, and a sample shop.

mod daemon;
mod for_tests;
mod port;
mod postgres;
mod private;
mod proxy;
mod redis;
mod shop;

pub use nix::sys::signal::Signal;

pub use self::port::free_port;
pub use self::postgres::LocalPostgres;
pub use self::proxy::{Backends, Proxy};
pub use self::redis::LocalRedis;
pub use self::shop::{STATS_PATH, Shop, Stats};
