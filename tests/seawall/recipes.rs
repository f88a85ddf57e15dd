//! The configs in `docs/guide.md`, each against requests and responses shaped like its framework's.

use std::io::Read;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Value, json};
use sqlx::{AssertSqlSafe, PgPool};

use crate::harness::{Database, Origin, Seawall, Seen, Stack, base_config, merge, respond, until};

const SCHEMA: &str = "
    create table categories (id int primary key, name text);
    create table products (id int primary key, category_id int, name text);
    create table tags (id int primary key, name text);
    create table product_tags (product_id int, tag_id int, primary key (product_id, tag_id));
    create table sessions (id text primary key);
    create table invoices (id int primary key, tenant_id text, total int);
    alter table products replica identity full;
    alter table invoices replica identity full;
    insert into categories values (1, 'shirts'), (2, 'hats');
    insert into products values (1, 1, 'blue'), (2, 1, 'red'), (3, 2, 'cap');
    insert into tags values (1, 'new'), (2, 'sale');
    insert into product_tags values (1, 1), (3, 2);
    insert into sessions values ('ann'), ('bob');
    insert into invoices values (1, 'acme', 10), (2, 'zenith', 20);
    create view shown as select id, category_id, json_build_object('id', id, 'name', name,
        'category', (select to_json(c) from categories c where c.id = category_id),
        'tags', array(select to_json(t) from tags t join product_tags on tag_id = t.id where product_id = p.id)) as body
    from products p";

/// The first TOML example under a heading of the guide.
fn recipe(heading: &str) -> String {
    let section = include_str!("../../docs/guide.md").split_once(&format!("# {heading}\n")).unwrap().1;
    section.split("```toml\n").nth(1).unwrap().split("```").next().unwrap().to_owned()
}

/// An API that answers each request with the text of the query that `query` writes for it, or else `otherwise`.
async fn start(
    config: &str,
    headers: &'static [(&str, &str)],
    otherwise: u16,
    query: fn(&Seen) -> String,
) -> Stack {
    let db = Database::start(&[], SCHEMA).await;
    let pool = PgPool::connect_lazy(&db.url()).unwrap();
    let origin = Origin::start(move |seen| {
        let pool = pool.clone();
        async move {
            let text = sqlx::query_scalar(AssertSqlSafe(format!("select ({})::text", query(&seen))))
                .fetch_one(&pool);
            let Some(text): Option<String> = text.await.unwrap() else {
                return respond(otherwise, headers, "");
            };
            if !seen.headers.contains_key("accept-encoding") {
                return respond(200, headers, text);
            }
            let mut packed = Vec::new();
            flate2::read::GzEncoder::new(text.as_bytes(), Default::default())
                .read_to_end(&mut packed)
                .unwrap();
            respond(200, &[headers, &[("content-encoding", "gzip")]].concat(), packed)
        }
    })
    .await;
    let sea = Seawall::start(&merge(&base_config(&db, &origin), config)).await;
    sea.live().await;
    Stack { sea, origin, db }
}

type Headers<'a> = &'a [(&'a str, &'a str)];

/// Which of these cached requests a write sends back to the origin.
async fn dropped_by(sea: &Stack, sql: &str, requests: &[(&str, Headers<'_>)]) -> Vec<usize> {
    for (target, headers) in requests {
        until(&format!("{target} is cached"), async || {
            sea.get_with(target, headers).await.reason() == "memory"
        })
        .await;
    }
    sea.write(sql).await;
    let mut dropped = Vec::new();
    for (index, (target, headers)) in requests.iter().enumerate() {
        let before = sea.origin.total();
        sea.get_with(target, headers).await;
        dropped.extend((sea.origin.total() > before).then_some(index));
    }
    dropped
}

fn first_number(seen: &Seen) -> String {
    let digits = seen.target.split(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty());
    digits.unwrap_or("null").to_owned()
}

async fn django() -> Stack {
    start(&recipe("Django REST framework"), &[("vary", "Accept, Cookie")], 404, |seen| match first_number(seen) {
        id if seen.target.contains('?') || id == "null" => format!(
            "select json_build_object('results', array(select body from shown where category_id = coalesce({id}, category_id)))"
        ),
        id => format!("select body from shown where id = {id}"),
    })
    .await
}

#[tokio::test]
async fn a_joined_response_is_dropped_by_exactly_the_rows_it_shows_even_when_compressed() {
    let sea = django().await;
    let gzip: Headers = &[("accept-encoding", "gzip, br")];
    let requests = [
        ("/api/products/1/", gzip),
        ("/api/products/2/", &[]),
        ("/api/products/3/", gzip),
        ("/api/products/?category=1", &[]),
        ("/api/products/?category=2", gzip),
        ("/api/products/", &[]),
    ];
    for (sql, dropped) in [
        ("update tags set name = 'old' where id = 1", &[0, 3, 5][..]),
        ("update categories set name = 'caps' where id = 2", &[2, 4, 5]),
        ("insert into product_tags values (2, 2)", &[1, 3, 5]),
        ("insert into products values (4, 2, 'top hat')", &[4, 5]),
        ("insert into tags values (3, 'unused'); insert into categories values (3, 'empty')", &[]),
        // A null names no row, so product 2 now depends on every category.
        ("update products set category_id = null where id = 2", &[1, 3, 5]),
        ("insert into categories values (4, 'any')", &[1]),
    ] {
        assert_eq!(dropped_by(&sea, sql, &requests).await, dropped, "{sql}");
    }
}

#[tokio::test]
async fn varying_on_cookies_does_not_bring_back_those_that_were_removed() {
    let sea = django().await;
    for visitor in 0..5 {
        let answer = sea
            .get_with("/api/products/1/", &[("cookie", &format!("_ga={visitor}; csrftoken={visitor}"))])
            .await;
        assert_eq!(answer.header("vary"), "Accept, Cookie");
    }
    assert!(matches!(&sea.origin.seen()[..], [only] if !only.headers.contains_key("cookie")));
    assert_eq!(sea.get_with("/api/products/1/", &[("cookie", "sessionid=1")]).await.reason(), "credentials");
}

#[tokio::test]
async fn rails_is_cached_despite_its_default_cache_control_and_slugs() {
    const DEFAULT: (&str, &str) = ("cache-control", "max-age=0, private, must-revalidate");
    let query = |seen: &Seen| format!("select name from products where id = {}", first_number(seen));
    let sea = start(&recipe("Rails"), &[DEFAULT], 404, query).await;
    let requests: [(_, Headers); 3] =
        [("/products/1-blue", &[]), ("/products/2-red", &[]), ("/products/2.json", &[])];
    assert_eq!(dropped_by(&sea, "update products set name = 'navy' where id = 1", &requests).await, [0, 2]);
    assert_eq!(sea.get("/products/1-blue").await.header(DEFAULT.0), DEFAULT.1);

    let obeying =
        merge(&base_config(&sea.db, &sea.origin), &merge(&recipe("Rails"), "defaults.override_origin = []"));
    let (obeying, before) = (Seawall::start(&obeying).await, sea.origin.total());
    obeying.get("/products/1-blue").await;
    obeying.get("/products/1-blue").await;
    // The first is asked for twice: as nobody, and then, since it is private, as the client.
    assert_eq!(sea.origin.total(), before + 3);
}

#[tokio::test]
async fn postgrest_filters_and_embeds_choose_the_dependencies() {
    let sea = start(&recipe("PostgREST"), &[], 404, |seen| {
        let compare = if seen.target.contains("=gt.") { ">" } else { "=" };
        format!("select json_agg(p) from products p where id {compare} {}", first_number(seen))
    })
    .await;
    let requests: [(_, Headers); 4] = [
        ("/products?id=eq.1", &[]),
        ("/products?id=eq.3", &[]),
        ("/products?id=gt.2", &[]),
        ("/products?id=eq.1&select=*,categories(*)", &[]),
    ];
    assert_eq!(dropped_by(&sea, "update products set name = 'x' where id = 3", &requests).await, [1, 2]);
    assert_eq!(dropped_by(&sea, "update categories set name = 'x' where id = 1", &requests).await, [3]);
    let unlisted = "/products?id=eq.1&select=*,tags(*)";
    sea.get(unlisted).await;
    sea.get(unlisted).await;
    assert_eq!(sea.origin.fetches(unlisted), 2);
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

fn bearer(session: &str, tenant: &str, expires: u64) -> String {
    let claims = json!({ "sid": session, "tenant_id": tenant, "exp": expires });
    format!("Bearer eyJhbGciOiJIUzI1NiJ9.{}.c2ln", URL_SAFE_NO_PAD.encode(claims.to_string()))
}

async fn tenants() -> Stack {
    start(&recipe("A multi-tenant API with JWTs"), &[("vary", "Authorization")], 401, |seen| {
        let Some(token) = seen.headers.get("authorization") else { return "select 'anonymous'".into() };
        let claims = URL_SAFE_NO_PAD.decode(token.to_str().unwrap().split('.').nth(1).unwrap()).unwrap();
        let claims: Value = serde_json::from_slice(&claims).unwrap();
        let (tenant, session, valid) = (&claims["tenant_id"], &claims["sid"], claims["exp"].as_u64().unwrap() > now());
        format!("select sum(total) from invoices, sessions s where tenant_id = {tenant} and s.id = {session} and {valid}")
            .replace('"', "'")
    })
    .await
}

#[tokio::test]
async fn each_user_has_their_own_entries_which_their_tenants_rows_and_their_logout_drop() {
    let sea = tenants().await;
    let (ann, bob) = (bearer("ann", "acme", now() + 3600), bearer("bob", "zenith", now() + 3600));
    let requests: [(_, Headers); 2] =
        [("/invoices", &[("authorization", &ann)]), ("/invoices", &[("authorization", &bob)])];
    assert_eq!(dropped_by(&sea, "insert into invoices values (3, 'zenith', 5)", &requests).await, [1]);
    assert_eq!(sea.get_with("/invoices", requests[0].1).await.text(), "10");
    assert_eq!(sea.get_with("/invoices", requests[1].1).await.text(), "25");
    assert_eq!(sea.get("/invoices").await.text(), "anonymous");
    assert_eq!(dropped_by(&sea, "delete from sessions where id = 'ann'", &requests).await, [0]);
    assert_eq!(sea.get_with("/invoices", requests[0].1).await.status, 401);
}

#[tokio::test]
async fn an_entry_ends_with_its_token_and_leaves_no_backup() {
    let sea = tenants().await;
    let expires = now() + 2;
    let token = bearer("ann", "acme", expires);
    while now() < expires {
        sea.get_with("/invoices", &[("authorization", &token)]).await;
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    sea.origin.fail_with(Some(503));
    assert_eq!(sea.get_with("/invoices", &[("authorization", &token)]).await.status, 503);
}

#[tokio::test]
async fn a_public_route_is_shared_and_its_fill_carries_no_credentials() {
    let sea = tenants().await;
    for user in ["ann", "bob"] {
        let headers = [("authorization", &*bearer(user, "acme", now() + 3600)), ("cookie", user)];
        assert_eq!(sea.get_with("/categories", &headers).await.text(), "anonymous");
    }
    assert!(matches!(&sea.origin.seen()[..], [only] if !only.headers.contains_key("cookie")));
}

#[tokio::test]
async fn a_header_or_the_host_names_the_tenant_and_a_view_stands_for_its_tables() {
    let config = "defaults.ignore_headers = ['x-*']
        [[route]]\npath = '/header'\ndepends_on = ['invoices.tenant_id = {header.X-Tenant}']
        [[route]]\npath = '/host'\ndepends_on = ['invoices.tenant_id = {host}']\nparams.host = '{}.example.com'
        [[route]]\npath = '/view'\ndepends_on = ['shown']";
    let sea = start(config, &[], 404, |_| "select 1".into()).await;
    let requests: [(_, Headers); 6] = [
        ("/header", &[("x-tenant", "acme")]),
        ("/header", &[("x-tenant", "zenith")]),
        ("/header", &[]),
        ("/host", &[("host", "acme.example.com:8443")]),
        ("/host", &[("host", "zenith.example.com")]),
        ("/view", &[]),
    ];
    assert_eq!(dropped_by(&sea, "update invoices set total = 0 where id = 1", &requests).await, [0, 2, 3]);
    assert_eq!(dropped_by(&sea, "delete from tags", &requests).await, [5]);
}

#[tokio::test]
async fn a_header_that_connection_names_does_not_poison_its_tenants_entry() {
    let config = "[[route]]\npath = '/t'\ndepends_on = ['invoices.tenant_id = {header.X-Tenant}']";
    let sea =
        start(config, &[], 404, |seen| format!("select {}", seen.headers.contains_key("x-tenant"))).await;
    assert_eq!(sea.get_with("/t", &[("x-tenant", "acme"), ("connection", "x-tenant")]).await.text(), "false");
    assert_eq!(sea.get_with("/t", &[("x-tenant", "acme")]).await.text(), "true");
}

#[tokio::test]
async fn a_new_cache_version_shares_nothing_with_the_old() {
    let redis = seawall::demo::LocalRedis::start(&[]).await.unwrap();
    let config = |version| {
        let fleet =
            format!("redis = {{ url = '{}', timeout = '30s' }}\ncache.version = '{version}'", redis.url());
        merge(crate::harness::ITEM_ROUTE, &fleet)
    };
    let old = Stack::items(&config("1")).await;
    let start =
        async |version| Seawall::start(&merge(&base_config(&old.db, &old.origin), &config(version))).await;
    let (same, new) = (start("1").await, start("2").await);
    same.live().await;
    new.live().await;
    let mut id = 0;
    until("an entry is shared", async || {
        id += 1;
        old.get(&format!("/items/{id}")).await;
        same.get(&format!("/items/{id}")).await.reason() == "redis"
    })
    .await;
    let before = old.origin.total();
    new.get(&format!("/items/{id}")).await;
    assert_eq!(old.origin.total(), before + 1);
}
