//! `seawall check` and `seawall init`, run as a user runs them.

use seawall::config::Config;
use seawall::demo::{LocalRedis, free_port};
use tempfile::TempDir;

use crate::harness::{Database, ITEM_ROUTE, ITEMS, Origin, command, merge, respond};

struct Outcome {
    passed: bool,
    text: String,
}

impl Outcome {
    #[track_caller]
    fn assert(&self, passed: bool, parts: &[&str]) {
        assert_eq!(self.passed, passed, "{}", self.text);
        for part in parts {
            assert!(self.text.contains(part), "{part:?} is not in:\n{}", self.text);
        }
    }
}

async fn run(folder: &TempDir, database_url: &str, args: &[&str]) -> Outcome {
    let mut run = tokio::process::Command::from(command());
    let output = run.args(args).current_dir(folder).env("DATABASE_URL", database_url).output().await.unwrap();
    Outcome {
        passed: output.status.success(),
        text: String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    }
}

async fn api() -> Origin {
    Origin::start(async |_| respond(404, &[], "")).await
}

async fn check(database_url: &str, config: &str) -> Outcome {
    let (folder, origin) = (TempDir::new().unwrap(), api().await);
    let base = format!("origin.url = '{}'\npostgres.url = '${{DATABASE_URL}}'", origin.url());
    std::fs::write(folder.path().join("seawall.toml"), merge(&base, config)).unwrap();
    run(&folder, database_url, &["check"]).await
}

fn route(path: &str, settings: &str) -> String {
    format!("[[route]]\npath = '{path}'\n{settings}\n")
}

const SHOP: &str = "
    create table categories (id int primary key, name text);
    create table products (id int primary key, slug text unique, category_id int references categories);
    create table tags (id int primary key);
    create table product_tags (product_id int references products, tag_id int references tags, primary key (product_id, tag_id));
    create table reviews (id int primary key, product_id int references products);";

#[tokio::test]
async fn a_sound_config_passes_and_nothing_is_changed() {
    let (db, redis) = (Database::start(&[], ITEMS).await, LocalRedis::start(&[]).await.unwrap());
    let routes = ITEM_ROUTE.to_owned() + &route("/children/{id}", "depends_on = ['items.parent = {id}']");
    check(&db.url(), &routes).await.assert(true, &["temporary", "ALTER TABLE items REPLICA IDENTITY FULL;"]);

    let fleet = format!("redis.url = '{}'\n{routes}", redis.url());
    check(&db.url(), &fleet)
        .await
        .assert(true, &["Redis answers", "ALTER SYSTEM SET max_slot_wal_keep_size"]);
    db.run("alter system set max_slot_wal_keep_size = '1GB'").await;
    db.run("select pg_reload_conf(); alter table items replica identity full").await;
    crate::harness::until("it is durable", async || {
        check(&db.url(), &fleet).await.text.contains("will be durable")
    })
    .await;
    assert!(!check(&db.url(), &fleet).await.text.contains("REPLICA IDENTITY"));

    assert_eq!(
        db.number("(select count(*) from pg_publication) + (select count(*) from pg_replication_slots)")
            .await,
        0
    );
    assert_eq!(redis::cmd("DBSIZE").query(&mut redis::Client::open(redis.url()).unwrap()), Ok(0));
}

#[tokio::test]
async fn every_problem_with_a_table_is_told_at_once_with_its_fix() {
    let schema = "create table bare (n int); create unlogged table scratch (id int primary key);
        create view shown as select * from items;
        create function tally() returns int8 stable language sql as 'select count(*) from items'";
    let db = Database::start(&[], &format!("{ITEMS} {schema}")).await;
    let routes = [
        route("/a/{id}", "depends_on = ['itmes', 'items.naem = {id}', 'bare', 'scratch']"),
        route("/b/{id}", "depends_on = []\nguard = 'shown.id = {id}'"),
        route("/c", "sql = 'select * from items, bare'\ndepends_on = ['bare']"),
        route("/d", "sql = 'select tally()'"),
        route("/e", "sql = 'delete from items returning id'"),
        route("/f", "sql = 'select 1 where {?n} is null'"),
    ];
    check(&db.url(), &routes.concat()).await.assert(
        false,
        &[
            "route /a/{id}: table itmes does not exist (the nearest is items)",
            "the nearest is name",
            "ALTER TABLE bare REPLICA IDENTITY FULL;",
            "ALTER TABLE scratch SET LOGGED;",
            "shown.id cannot have a guard",
            "route /c: the statement reads items, which depends_on leaves out",
            "route /d: the statement calls tally()",
            "must be one query that only reads",
            "Give the parameter a type",
            "9 problems",
        ],
    );
}

#[tokio::test]
async fn running_the_statements_that_it_prints_gives_a_role_all_it_needs() {
    let db = Database::start(
        &[],
        &format!("{ITEMS} create role app login; alter table items enable row level security"),
    )
    .await;
    let guarded = format!("{ITEM_ROUTE}guard = 'items.id = {{id}}'");
    let mut fixes = Vec::new();
    for _ in 0..5 {
        let outcome = check(&db.url_as("app"), &guarded).await;
        for line in outcome.text.lines().filter(|line| line.starts_with("error ")) {
            fixes.push(line.rsplit(": ").next().unwrap().to_owned());
            db.run(&fixes[fixes.len() - 1]).await;
        }
    }
    check(&db.url_as("app"), &guarded).await.assert(true, &["role app can stream"]);
    fixes.sort();
    let expected = [
        "ALTER ROLE app REPLICATION;",
        "CREATE POLICY app_guard ON items FOR SELECT TO app USING (true);",
        &db.publication_advice("items").await,
        "GRANT SELECT (ctid, id) ON items TO app;",
    ];
    assert_eq!(fixes, expected);
}

#[tokio::test]
async fn a_managed_service_gets_its_own_fixes() {
    let db = Database::start(&[("wal_level", "replica")], "create role app login").await;
    check(&db.url(), "").await.assert(false, &["ALTER SYSTEM SET wal_level = logical"]);
    for (marker, fixes) in [
        ("rds_superuser", ["rds.logical_replication", "GRANT rds_replication TO app;"]),
        ("cloudsqlsuperuser", ["cloudsql.logical_decoding", "ALTER ROLE app WITH REPLICATION;"]),
    ] {
        db.run(&format!("create role {marker}")).await;
        check(&db.url_as("app"), "").await.assert(false, &fixes);
        db.run(&format!("drop role {marker}")).await;
    }
}

#[tokio::test]
async fn servers_that_are_down_are_each_named_without_their_passwords() {
    let port = free_port().unwrap();
    let config =
        format!("origin.url = 'http://127.0.0.1:{port}'\nredis.url = 'redis://:hunter2@127.0.0.1:{port}'");
    let outcome = check(&format!("postgres://app:hunter2@127.0.0.1:{port}/shop"), &config).await;
    outcome.assert(false, &["cannot reach Postgres", "Redis at", "the origin at"]);
    assert!(!outcome.text.contains("hunter2"));
}

#[tokio::test]
async fn replicas_must_be_standbys_and_certificates_readable() {
    let db = Database::start(&[], ITEMS).await;
    let standby = db.server.standby(&[]).await.unwrap();
    let replica = |url: String| format!("postgres.replicas = ['{url}']");
    check(&db.url(), &replica(standby.url())).await.assert(true, &["is a standby of it"]);
    check(&db.url(), &replica(db.url())).await.assert(false, &["is not a physical standby"]);
    check(&standby.url(), "").await.assert(false, &["Point it at the primary"]);
    check(&db.url(), "tls = { cert = 'absent.pem', key = 'key.pem' }").await.assert(false, &["absent.pem"]);
}

#[tokio::test]
async fn a_list_needs_a_dependency_on_its_membership() {
    let db = Database::start(&[], SHOP).await;
    for (depends_on, passes) in [
        ("'products.id = {$.items[*].id}'", false),
        ("'products.id = {$.items[*].id}', 'reviews.product_id = {$.items[*].id}'", false),
        ("'products.id = {id}', 'tags.id = {$.tags[*].id}'", false),
        ("'products.id = {id}', 'tags.id = {$.tags[*].id}', 'product_tags.product_id = {id}'", true),
        ("'products.category_id = {id}', 'categories.id = {$.items[*].category.id}'", true),
        ("'products', 'product_tags.product_id = {$[*].id}', 'tags.id = {$[*].tags[*].id}'", true),
        ("'products.id = {id}', 'categories.id = {$.category.id}'", true),
    ] {
        let outcome = check(&db.url(), &route("/p/{id}", &format!("depends_on = [{depends_on}]"))).await;
        outcome.assert(passes, if passes { &[] } else { &["a row that joins $"] });
        assert!(!outcome.text.contains("warning"), "{}", outcome.text);
    }
}

/// Each route of the file that `init` wrote, with its dependencies.
fn drafted(folder: &TempDir) -> Vec<String> {
    let text = std::fs::read_to_string(folder.path().join("seawall.toml")).unwrap();
    let config = Config::parse_with("draft", &text, &|_| Some("postgres://db".into())).unwrap();
    let line = |route: &seawall::config::Route| {
        let dependencies: Vec<_> = route.depends_on.iter().map(ToString::to_string).collect();
        format!("{}: {}", route.path, if route.cache { dependencies.join(", ") } else { "uncached".into() })
    };
    config.routes.iter().map(line).collect()
}

#[tokio::test]
async fn init_drafts_from_keys_a_config_that_check_passes() {
    let odd = "create table log (tag_id int references tags); create schema other; create table other.reviews (id int primary key);
        create table \"Odd \"\"${Name}\n[x]\" (id int primary key, category_id int references categories)";
    let (db, folder, origin) =
        (Database::start(&[], &format!("{SHOP} {odd}")).await, TempDir::new().unwrap(), api().await);
    let url = db.url_as("postgres:hunter2");
    run(&folder, &url, &["init", "--origin", &origin.url(), "--prefix", "api/"])
        .await
        .assert(true, &["Wrote seawall.toml"]);
    let routes = drafted(&folder);
    for expected in [
        "/api/products/{id}: products.id = {id}, product_tags.product_id = {id}, tags, public.reviews.product_id = {id}, categories",
        "/api/reviews: public.reviews, products, categories",
        "/api/tags: uncached",
    ] {
        assert!(routes.iter().any(|route| route == expected), "{expected} is not in {routes:#?}");
    }
    assert!(!std::fs::read_to_string(folder.path().join("seawall.toml")).unwrap().contains("hunter2"));
    run(&folder, &url, &["check"]).await.assert(true, &[]);
    run(&folder, &url, &["init"]).await.assert(false, &["--force"]);
    assert_eq!(drafted(&folder), routes);
}

#[tokio::test]
async fn init_takes_its_paths_from_an_openapi_file() {
    let (db, folder) = (Database::start(&[], SHOP).await, TempDir::new().unwrap());
    let document = "\u{feff}openapi: 3.0.0
servers: [{ url: 'https://shop.example/{version}/', variables: { version: { default: v1 } } }]
paths:
  /products/mine: { get: {} }
  /products/{slug}: { get: {} }
  /orders: { post: {} }
  /files/{name}.zip: { get: {} }
  /files/old-{name}: { get: {} }
  /products/{productId}/reviews:
    get:
      responses:
        200: { content: { application/json: { schema: { $ref: '#/components/schemas/Review' } } } }
components:
  schemas:
    Review: { properties: { tags: {}, reply: { $ref: '#/components/schemas/Review' } } }
";
    std::fs::write(folder.path().join("api.yaml"), document.replace('\n', "\r\n")).unwrap();
    run(&folder, &db.url(), &["init", "--openapi", "api.yaml"])
        .await
        .assert(true, &["2 cached routes and 2 uncached"]);
    let expected = [
        "/v1/products/mine: uncached",
        "/v1/products/{slug}: products.slug = {slug}, product_tags, tags, reviews, categories",
        "/v1/files/{name}.zip: uncached",
        "/v1/products/{productId}/reviews: reviews.product_id = {productId}, products.id = {productId}, products, categories, tags",
    ];
    assert_eq!(drafted(&folder), expected);
    std::fs::write(folder.path().join("api.yaml"), "{ \"paths\": ").unwrap();
    run(&folder, &db.url(), &["init", "--force", "--openapi", "api.yaml"])
        .await
        .assert(false, &["api.yaml", "line 1"]);
    assert_eq!(drafted(&folder), expected);
}

#[tokio::test]
async fn init_tells_like_names_apart_and_looks_through_a_child_table() {
    let schema = "create table states (id int primary key); create table stats (id int primary key);
        create table planes (id int primary key);
        create table \"user\" (id int primary key); create table users (ids int[], id int primary key);
        create table products (id int primary key); create table orders (id int primary key);
        create table order_lines (id int primary key, order_id int references orders, product_id int references products)";
    let (db, folder) = (Database::start(&[], schema).await, TempDir::new().unwrap());
    let paths = ["stats", "stat", "state", "plans", "users", "orders"];
    let paths = paths.map(|name| format!("  /{name}/{{id}}: {{ get: {{}} }}\n")).concat();
    std::fs::write(folder.path().join("api.yaml"), format!("paths:\n{paths}")).unwrap();
    run(&folder, &db.url(), &["init", "--openapi", "api.yaml"]).await.assert(true, &[]);
    let expected = [
        "/stats/{id}: stats.id = {id}",
        "/stat/{id}: stats.id = {id}",
        "/state/{id}: states.id = {id}",
        "/plans/{id}: uncached",
        "/users/{id}: users.id = {id}",
        "/orders/{id}: orders.id = {id}, order_lines.order_id = {id}, products",
    ];
    assert_eq!(drafted(&folder), expected);
}

#[tokio::test]
async fn a_bad_url_in_the_environment_is_traced_to_its_variable() {
    for (url, fault) in [
        ("", "is empty"),
        ("postgresql+psycopg://app:hunter2@127.0.0.1:1/shop", "driver"),
        ("\"postgres://app:hunter2@127.0.0.1:1/shop\"", "quotes"),
    ] {
        let outcome = check(url, "").await;
        outcome.assert(false, &["${DATABASE_URL}", "environment variable DATABASE_URL", fault]);
        assert!(!outcome.text.contains("hunter2"), "{}", outcome.text);
    }
}

#[tokio::test]
async fn a_guard_on_an_uncached_route_is_refused() {
    let config = route("/items/{id}", "cache = false\nguard = 'items.id = {id}'");
    let url = format!("postgres://127.0.0.1:{}", free_port().unwrap());
    check(&url, &config).await.assert(false, &["`guard` has no effect with `cache = false`"]);
}
