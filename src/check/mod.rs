//! Tries a config against the servers that it names, changing nothing, and says how to mend what is wrong.

mod lists;
mod origin;
mod provider;
mod redis;
mod report;
mod server;
mod statements;
mod tables;

use futures_util::future::OptionFuture;

pub use report::{Level, Report};

use crate::config::Config;

pub async fn run(config: &Config) -> Report {
    let (origin, postgres, redis) = tokio::join!(
        OptionFuture::from(config.origin.as_ref().map(origin::check)),
        OptionFuture::from(config.postgres.as_ref().map(|postgres| server::check(config, postgres))),
        OptionFuture::from(config.redis.as_ref().map(|redis| self::redis::check(config, redis))),
    );
    let mut report = Report::default();
    if let Some(tls) = &config.tls {
        match crate::server::acceptor(&crate::server::Tls { cert: tls.cert.clone(), key: tls.key.clone() }) {
            Ok(_) => report.add(Level::Ok, "the TLS certificate and its key fit"),
            Err(error) => report.add(Level::Error, format!("{:#}", anyhow::Error::from(error))),
        }
    }
    [origin, redis, postgres].into_iter().flatten().for_each(|part| report.append(part));
    report
}
