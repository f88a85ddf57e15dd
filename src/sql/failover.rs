//! Keeping statements on the server that the feed follows.

use std::future::ready;
use std::sync::Arc;

use parking_lot::Mutex;
use sqlx::postgres::PgPoolOptions;

use crate::clock::Moment;
use crate::feed::Feed;

/// Has the pool close the connections that it made before the feed moved to another server. An old primary that is
/// left running keeps them open, and its rows would be cached as if they were the new one's.
pub fn follow(pool: PgPoolOptions, feed: Arc<Feed>) -> PgPoolOptions {
    let followed = Mutex::new((feed.plan().history, Moment::LONG_AGO));
    pool.before_acquire(move |_, connection| {
        let (history, (known, since)) = (feed.plan().history, &mut *followed.lock());
        if history != *known {
            (*known, *since) = (history, Moment::now());
        }
        Box::pin(ready(Ok(connection.age < since.elapsed())))
    })
}
