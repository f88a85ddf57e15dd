//! The sample shop: an ordinary API on axum and sqlx that knows nothing of the cache in front of it.

mod catalog;
mod orders;
mod reply;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use axum::extract::{Request, State};
use axum::http::header::CACHE_CONTROL;
use axum::middleware::{self, Next};
use axum::routing::{delete, get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use sqlx::PgPool;
use sqlx::postgres::PgPoolOptions;
use tokio::net::TcpListener;

use crate::postgres::{Database, Problem};

/// Answers with [`Stats`], and is neither counted nor delayed.
pub const STATS_PATH: &str = "/demo/stats";

#[derive(Debug, Deserialize, Serialize)]
pub struct Stats {
    /// Where the API itself listens, for a client that reached it through the proxy.
    pub api_port: u16,
    /// The highest product id when the API started.
    pub products: i64,
    /// GET and HEAD requests since then.
    pub reads: u64,
    pub writes: u64,
}

pub struct Shop {
    database: PgPool,
    products: i64,
}

#[derive(Default)]
struct Traffic {
    reads: AtomicU64,
    writes: AtomicU64,
    delay: Duration,
}

impl Shop {
    /// Connects, and unless the database already holds the shop, creates it with this many products.
    pub async fn open(database_url: &str, products: u32) -> Result<Self> {
        let database = Database::new(database_url).context("the database URL is not valid")?;
        let pool = PgPoolOptions::new().max_connections(16).test_before_acquire(false);
        let parameters = [("application_name", "shop"), ("TimeZone", "UTC")];
        let database = database.pool(pool.acquire_timeout(Duration::from_secs(10)), &parameters)?;
        let connection = database.acquire().await.map_err(Problem::from);
        let mut connection = connection.context("cannot connect to the shop's database")?.detach();
        sqlx::query("select set_config('shop.products', $1, false)")
            .bind(products.to_string())
            .execute(&mut connection)
            .await?;
        sqlx::migrate!().run(&mut connection).await.context("cannot create the shop's tables")?;
        let highest = sqlx::query_scalar("select coalesce(max(id), 0) from products");
        let products = highest.fetch_one(&mut connection).await?;
        Ok(Self { database, products })
    }

    /// Serves until dropped. Each answer is held for `delay` *after* its query, as slow rendering would.
    pub async fn serve(self, listener: TcpListener, delay: Duration) -> Result<()> {
        let traffic = Arc::new(Traffic { delay, ..Traffic::default() });
        let (api_port, products, counted) = (listener.local_addr()?.port(), self.products, traffic.clone());
        let stats = move || {
            let (reads, writes) = (counted.reads.load(Relaxed), counted.writes.load(Relaxed));
            async move { ([(CACHE_CONTROL, "no-store")], Json(Stats { api_port, products, reads, writes })) }
        };
        let api = Router::new()
            .route("/categories", get(catalog::categories))
            .route("/products", get(catalog::products).post(catalog::add_product))
            .route(
                "/products/{id}",
                get(catalog::product).put(catalog::edit_product).delete(catalog::remove_product),
            )
            .route("/prices/{id}", get(catalog::product))
            .route("/offers/{id}", get(catalog::product))
            .route("/products/{id}/reviews", get(catalog::reviews).post(catalog::add_review))
            .route("/reviews/{id}", delete(catalog::remove_review))
            .route("/orders", post(orders::place))
            .route("/orders/{id}", get(orders::order).put(orders::set_status).delete(orders::remove))
            .route("/orders/{order}/lines/{line}", get(orders::line).put(orders::set_line))
            .layer(middleware::from_fn_with_state(traffic, count))
            .route(STATS_PATH, get(stats))
            .with_state(self.database);
        let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
        Ok(axum::serve(listener, api).await?)
    }
}

async fn count(
    State(traffic): State<Arc<Traffic>>,
    request: Request,
    next: Next,
) -> axum::response::Response {
    let counter = if request.method().is_safe() { &traffic.reads } else { &traffic.writes };
    counter.fetch_add(1, Relaxed);
    let response = next.run(request).await;
    if !traffic.delay.is_zero() {
        tokio::time::sleep(traffic.delay).await;
    }
    response
}
