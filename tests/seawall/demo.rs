//! `seawall demo`, and the shop behind it.

use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use seawall::demo::{LocalPostgres, free_port};
use serde_json::{Value, json};
use sqlx::{Connection, PgConnection};
use tempfile::TempDir;
use tokio::net::TcpStream;

use crate::harness::{Answer, command, get, send, until};

/// A running demo, with a temporary directory of its own. It is asked to stop when dropped, since a kill would
/// leave its servers behind.
pub struct Demo {
    child: Child,
    output: TempDir,
    scratch: TempDir,
}

impl Demo {
    pub async fn start(args: &[&str]) -> Self {
        let ports = ["--port=0", "--admin-port=0", "--api-port=0", "--products=300"];
        let mut demo = Self::spawn(&[&ports, args].concat());
        until("the demo is ready", async || {
            assert!(demo.child.try_wait().unwrap().is_none(), "{}", demo.read("stderr"));
            demo.read("stdout").ends_with("}\n") || demo.read("stdout").contains("Ctrl-C")
        })
        .await;
        demo
    }

    fn spawn(args: &[&str]) -> Self {
        let (output, scratch) = (TempDir::new().unwrap(), TempDir::new().unwrap());
        std::fs::set_permissions(scratch.path(), PermissionsExt::from_mode(0o755)).unwrap();
        let file = |name| std::fs::File::create(output.path().join(name)).unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_seawall"));
        command.arg("demo").args(args).env("TMPDIR", scratch.path()).stdin(Stdio::null());
        Self {
            child: command.stdout(file("stdout")).stderr(file("stderr")).spawn().unwrap(),
            output,
            scratch,
        }
    }

    fn read(&self, stream: &str) -> String {
        std::fs::read_to_string(self.output.path().join(stream)).unwrap()
    }

    fn addresses(&self) -> Value {
        serde_json::from_str(&self.read("stdout")).unwrap()
    }

    /// The URL of a part, for a demo started with `--json`.
    pub fn url(&self, part: &str) -> String {
        self.addresses()[part].as_str().unwrap().to_owned()
    }

    async fn exit_code(&mut self) -> Option<i32> {
        until("the demo has stopped", async || self.child.try_wait().unwrap().is_some()).await;
        self.child.wait().unwrap().code()
    }

    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id().cast_signed()), signal).unwrap();
    }

    fn files(&self) -> usize {
        self.scratch.path().read_dir().unwrap().count()
    }
}

impl Drop for Demo {
    fn drop(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) {
            self.signal(Signal::SIGTERM);
            let _ = self.child.wait();
        }
    }
}

async fn write(method: &str, url: &str, body: Value) -> Answer {
    send(method, url, &[("content-type", "application/json")], &body.to_string()).await
}

#[tokio::test]
async fn the_tour_does_what_it_says() {
    let demo = Demo::start(&["--no-redis"]).await;
    let tour = demo.read("stdout");
    let line = |text| tour.lines().find(|line| line.contains(text)).unwrap_or_else(|| panic!("{tour}"));
    let run = |text| {
        let output = Command::new("sh").args(["-c", line(text)]).env("no_proxy", "*").output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    };

    until("it is a hit", async || run("curl -i").contains("detail=memory")).await;
    assert!(run("psql").contains("UPDATE 1"));
    until("the price is new", async || run("curl -i").contains(r#""price_cents":1,"#)).await;
    assert_eq!(run("curl -I").matches("404 Not Found").count(), 10);
}

#[tokio::test]
async fn each_route_of_the_demo_follows_its_rows() {
    let demo = Demo::start(&["--json"]).await;
    let mut database = PgConnection::connect(&demo.url("postgres")).await.unwrap();
    for (path, change) in [
        ("/products/1", "update products set stock = 0 where id = 1"),
        ("/products?category=2", "update products set category_id = 3 where id = 2"),
        ("/products", "delete from products where id = 20"),
        ("/products/1/reviews", "delete from reviews where id = 1"),
        ("/categories", "insert into categories (name) values ('Boats')"),
        ("/orders/1", "update order_lines set quantity = 9 where order_id = 1"),
        ("/orders/1/lines/3", "update products set name = 'Oar' where id = 3"),
    ] {
        let (cached, direct) = (demo.url("proxy") + path, demo.url("origin") + path);
        until(&format!("{path} is a hit"), async || get(&cached).await.reason() == "memory").await;
        let before = get(&cached).await.body;
        sqlx::query(change).execute(&mut database).await.unwrap();
        let after = get(&direct).await.body;
        assert_ne!(before, after, "{path}");
        until(&format!("{path} is fresh"), async || get(&cached).await.body == after).await;
    }
    let missing = || format!("{}/products/{}", demo.url("proxy"), fastrand::u32(1000..));
    until("the guard answers", async || get(&missing()).await.reason() == "guard").await;
}

#[tokio::test]
async fn a_signal_stops_every_part_and_leaves_no_files() {
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        let mut demo = Demo::start(&["--json"]).await;
        demo.signal(signal);
        assert_eq!(demo.exit_code().await, Some(0));
        assert_eq!(demo.files(), 0);
        for part in ["proxy", "admin", "origin", "postgres", "redis"] {
            let port = url::Url::parse(&demo.url(part)).unwrap().port().unwrap();
            until(part, async || TcpStream::connect(("127.0.0.1", port)).await.is_err()).await;
        }
    }
}

#[tokio::test]
async fn a_signal_while_it_starts_leaves_no_files() {
    let mut demo = Demo::spawn(&["--no-proxy", "--api-port=0"]);
    until("it has begun", async || demo.files() > 0).await;
    demo.signal(Signal::SIGTERM);
    assert_eq!(demo.exit_code().await, Some(0));
    assert_eq!(demo.files(), 0);
}

#[tokio::test]
async fn a_port_in_use_is_named_with_its_flag() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let mut demo = Demo::spawn(&["--port=0", "--api-port=0", "--admin-port", &port]);
    assert_eq!(demo.exit_code().await, Some(1));
    assert!(demo.read("stderr").contains(&format!("port {port}: choose another with --admin-port")));
}

#[tokio::test]
async fn the_shop_reads_writes_and_counts() {
    let demo = Demo::start(&["--json", "--no-proxy", "--no-redis"]).await;
    let at = |path| demo.url("origin") + path;
    assert!(demo.addresses()["proxy"].is_null() && demo.addresses()["redis"].is_null());
    assert!((950..1100).contains(&get(&at("/products/300")).await.body.len()));

    let new = json!({ "category_id": 1, "name": "'; drop table products; --", "price_cents": 5 });
    let product = write("POST", &at("/products"), new.clone()).await.json();
    assert_eq!(
        [&product["id"], &product["version"], &product["name"]],
        [&json!(301), &json!(1), &new["name"]]
    );
    let product = write("PUT", &at("/products/301"), json!({ "stock": 7 })).await.json();
    assert_eq!([&product["version"], &product["stock"], &product["price_cents"]], [2, 7, 5]);

    assert_eq!(write("POST", &at("/products/301/reviews"), json!({ "stars": 4 })).await.status, 201);
    assert_eq!(get(&at("/products/301/reviews")).await.json()[0]["stars"], 4);
    let order =
        write("POST", &at("/orders"), json!({ "lines": [{ "product_id": 301, "quantity": 2 }] })).await;
    assert_eq!(
        order.json()["lines"],
        json!([{ "order_id": 1001, "line": 1, "product_id": 301, "quantity": 2 }])
    );
    let line = write("PUT", &at("/orders/1001/lines/2"), json!({ "product_id": 5, "quantity": 1 })).await;
    assert_eq!(line.json()["product"]["id"], 5);
    assert_eq!(
        write("PUT", &at("/orders/1001"), json!({ "status": "shipped" })).await.json()["status"],
        "shipped"
    );

    for wrong in
        [json!({ "stock": -1 }), json!({ "category_id": 0 }), json!({ "name": "\0" }), json!({ "stok": 1 })]
    {
        assert_eq!(write("PUT", &at("/products/301"), wrong).await.status, 422);
    }
    for path in ["/products/301", "/orders/1001", "/reviews/1"] {
        assert_eq!(send("DELETE", &at(path), &[], "").await.status, 204);
        assert_eq!(send("DELETE", &at(path), &[], "").await.status, 404);
    }
    let stats = get(&at("/demo/stats")).await.json();
    assert_eq!([&stats["reads"], &stats["writes"]], [2, 16]);
}

#[tokio::test]
async fn the_api_alone_keeps_its_data_over_a_restart() {
    let (postgres, port) = (LocalPostgres::start(&[]).await.unwrap(), free_port().unwrap());
    let listen = format!("127.0.0.1:{port}");
    for version in [2, 3] {
        let _api =
            Demo::spawn(&["api", "--database-url", &postgres.url(), "--listen", &listen, "--products=5"]);
        until("it listens", async || TcpStream::connect(&listen).await.is_ok()).await;
        let headers = [("content-type", "application/json"), ("connection", "close")];
        let product = send("PUT", &format!("http://{listen}/products/5"), &headers, "{}").await;
        assert_eq!(product.json()["version"], version);
    }
}

#[tokio::test]
async fn the_demos_servers_need_the_passwords_that_it_prints() {
    let demo = Demo::start(&["--json", "--no-proxy"]).await;
    let without_password = |url: &str| {
        let mut url = url::Url::parse(url).unwrap();
        url.set_password(None).and(url.set_username("")).unwrap();
        url.to_string()
    };
    let (postgres, redis) = (demo.url("postgres"), demo.url("redis"));
    PgConnection::connect(&postgres).await.unwrap();
    let refusal = PgConnection::connect(&(without_password(&postgres) + "?user=postgres")).await.unwrap_err();
    assert!(refusal.to_string().contains("password authentication failed"), "{refusal}");
    let ping = |url: &str| redis::cmd("PING").exec(&mut redis::Client::open(url)?);
    ping(&redis).unwrap();
    ping(&without_password(&redis)).unwrap_err();
    for folder in demo.scratch.path().read_dir().unwrap() {
        assert_eq!(folder.unwrap().metadata().unwrap().permissions().mode() & 0o077, 0);
    }
}

#[tokio::test]
async fn the_api_alone_does_not_take_its_database_from_the_environment() {
    let mut api = tokio::process::Command::from(command());
    let output = api.args(["demo", "api"]).env("DATABASE_URL", "not a URL").output().await.unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(error.contains("required") && error.contains("--database-url"), "{error}");
}
