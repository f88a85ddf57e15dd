//! The admin server: health, status, metrics, the dashboard, and what an operator can ask of an instance.

mod access;
mod actions;
mod dashboard;
mod health;
mod metrics;
mod pulse;
mod status;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use http::StatusCode;
use http::header::CONTENT_TYPE;
use serde_json::{Value, json};
use strum::VariantArray;
use tokio::net::TcpListener;

use self::pulse::Pulse;
use self::status::Status;
use crate::http::problem;
use crate::instance::Instance;
use crate::proxy::Reason;

type Shared = State<Arc<Instance>>;

pub async fn serve(instance: Arc<Instance>) -> Result<()> {
    let address = instance.proxy.load().config.admin.listen;
    let listener = TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address} (admin.listen)"))?;
    let address = listener.local_addr()?;
    tracing::info!("the dashboard is at http://{address}");
    let pulse = Arc::new(Pulse::new(instance.clone(), address.port()));
    let figures = pulse.clone();
    let routes = dashboard::routes()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/explain", post(actions::explain))
        .route("/purge", post(actions::purge))
        .route(
            "/metrics",
            get(async |State(it): Shared| ([(CONTENT_TYPE, metrics::MEDIA_TYPE)], metrics::render(&it))),
        )
        .route("/status", get(async |State(instance): Shared| Json(Status::of(&instance))))
        .route("/traffic", get(async move || Json(figures.overview().await)))
        .route("/reasons", get(reasons))
        .route("/reload", post(reload));
    let routes = routes.layer(axum::middleware::from_fn_with_state(instance.clone(), access::check));
    instance.farewells.spawn(async move { pulse.run().await });
    Ok(axum::serve(listener, routes.with_state(instance)).await?)
}

/// Ready whenever requests can be served, degraded or not.
async fn ready(State(instance): Shared) -> (StatusCode, &'static str) {
    if instance.stopping.is_cancelled() {
        (StatusCode::SERVICE_UNAVAILABLE, "stopping\n")
    } else {
        (StatusCode::OK, "ready\n")
    }
}

/// What each reason in `/status`, `/metrics` and `Cache-Status` means.
async fn reasons() -> Json<BTreeMap<&'static str, Value>> {
    let describe =
        |reason: &Reason| (reason.name(), json!({ "hit": reason.is_hit(), "meaning": reason.explanation() }));
    Json(Reason::VARIANTS.iter().map(describe).collect())
}

async fn reload(State(instance): Shared) -> Response {
    match instance.reloader.reload(&instance).await {
        Ok(()) => Json(json!({ "reloaded": true })).into_response(),
        Err(why) => problem::response(StatusCode::UNPROCESSABLE_ENTITY, &why).into_response(),
    }
}
