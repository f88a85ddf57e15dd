//! `seawall purge`, and `seawall explain`.

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use seawall::demo::{LocalRedis, Signal};
use tempfile::TempDir;

use crate::harness::{Fleet, ITEM_ROUTE, ITEMS, Origin, Seawall, Stack, command, respond, until};

const PARENTS: &str = "[[route]]\npath = '/parents/{id}'\ndepends_on = ['items.id = {id}']\n";

#[tokio::test]
async fn each_kind_of_purge_reaches_the_whole_fleet_and_nothing_else() {
    let server = LocalRedis::start(&[]).await.unwrap();
    let mut fleet = Fleet::on(&server, &format!("{ITEM_ROUTE}{PARENTS}")).await;
    fleet.leader_first().await;
    let targets = ["/items/1", "/items/2", "/parents/1"];
    let purges: [(&[&str], [bool; 3]); 5] = [
        (&["--url", "http://any.host/items/1"], [true, false, false]),
        (&["--route", "/items/{id}"], [true, true, false]),
        (&["--row", "public.items.id = 01"], [true, false, true]),
        (&["--table", "Items"], [true; 3]),
        (&["--all"], [true; 3]),
    ];
    for (round, (args, purged)) in purges.into_iter().enumerate() {
        for node in &fleet.nodes {
            node.warm(&targets).await;
        }
        fleet.nodes[round % 3].cli(&[&["purge"], args].concat()).await.unwrap();
        join_all(fleet.nodes.iter().map(Seawall::caught_up)).await;
        for (target, purged) in targets.into_iter().zip(purged) {
            let answer = fleet.nodes[(round + 1) % 3].get(target).await;
            assert_eq!(answer.reason(), if purged { "changed" } else { "memory" }, "{target} after {args:?}");
        }
    }

    server.signal(Signal::SIGSTOP).unwrap();
    assert!(fleet.nodes[0].cli(&["purge", "--all"]).await.unwrap_err().contains("did not confirm"));
}

#[tokio::test]
async fn a_purge_of_what_does_not_exist_says_so() {
    let sea = Stack::items("").await;
    for (args, message) in [
        (["--route", "/items"], "There are: /items/{id}"),
        (["--table", "itmes"], "no table called itmes"),
        (["--row", "items"], "as in products.id = 7"),
        (["--url", "items 1"], "neither a path"),
        (["--route", "/items/*"], "There are: /items/{id}"),
        (["--surrogate-key", "item-*"], "wildcard"),
        (["--surrogate-key", "item-?"], "wildcard"),
        (["--surrogate-key", "a item-%"], "wildcard"),
        (["--surrogate-key", " "], "is empty"),
    ] {
        let error = sea.cli(&[&["purge"], args.as_slice()].concat()).await.unwrap_err();
        assert!(error.contains(message), "{error}");
    }
}

#[tokio::test]
async fn surrogate_keys_purge_off_a_route_too() {
    let origin = Origin::start(async |seen| {
        respond(
            200,
            &[("cache-control", "max-age=600"), ("surrogate-key", &format!("all {}", &seen.target[1..]))],
            "",
        )
    })
    .await;
    let sea = Seawall::start(&format!("origin.url = '{}'", origin.url())).await;
    sea.warm(&["/a", "/b"]).await;
    sea.cli(&["purge", "--surrogate-key", "a"]).await.unwrap();
    sea.expect("/a", "", "changed").await;
    sea.expect("/b", "", "memory").await;
}

#[tokio::test]
async fn every_surrogate_key_counts_however_many_there_are_and_however_they_are_listed() {
    let origin = Origin::start(async |seen| {
        let keys = match seen.target.as_str() {
            "/many" => (0..3000).map(|n| format!("k{n} ")).collect(),
            _ => "a, b\tc".to_owned(),
        };
        respond(200, &[("cache-control", "max-age=600"), ("surrogate-key", &keys)], "")
    })
    .await;
    let sea = Seawall::start(&format!("origin.url = '{}'", origin.url())).await;
    for (keys, target) in
        [("k0", "/many"), ("k1024", "/many"), ("k2999", "/many"), ("a", "/few"), ("x c", "/few")]
    {
        sea.warm(&["/many", "/few"]).await;
        sea.cli(&["purge", "--surrogate-key", keys]).await.unwrap();
        sea.expect(target, "", "changed").await;
        if target == "/many" {
            sea.expect("/few", "", "memory").await;
        }
    }
}

#[tokio::test]
async fn a_purge_with_a_wildcard_drops_all_that_it_could_match_and_says_so() {
    let sea = Stack::items(&format!("{ITEM_ROUTE}{PARENTS}")).await;
    let targets = ["/items/1", "/items/12?page=2", "/parents/1", "/items/caf%C3%A9"];
    sea.origin.fail_with(Some(404));
    for (args, said, purged) in [
        (["--url", "/items/*"], "route /items/{id}, responses on no", [true, true, false, true]),
        (["--url", "/items/1.*"], "route /items/{id}, responses", [true, true, false, true]),
        (["--url", "/items/12?page=*"], "route /items/{id}, responses", [true, true, false, true]),
        (["--url", "/items/1?"], "route /items/{id}, responses", [true, true, false, true]),
        (["--url", "/items/%"], "route /items/{id}, responses", [true, true, false, true]),
        (["--url", "/items/.+"], "route /items/{id}, responses", [true, true, false, true]),
        (["--url", "/items/[0-9]+"], "route /items/{id}, responses", [true, true, false, true]),
        (["--url", "/items/:id"], "route /items/{id}, responses", [true, true, false, true]),
        (["--url", "/parents/{id}"], "match: route /parents/{id}, responses", [false, false, true, false]),
        (["--url", "/*"], "route /items/{id}, route /parents/{id}", [true; 4]),
        (["--url", "/items/café"], "every variant", [false, false, false, true]),
        (["--row", "items.id = '1%'"], "whatever its value", [true; 4]),
    ] {
        sea.warm(&targets).await;
        let output = sea.cli(&[&["purge"], args.as_slice()].concat()).await.unwrap();
        assert!(output.contains(said), "{output}");
        for (target, purged) in targets.into_iter().zip(purged) {
            assert_eq!(
                sea.get(target).await.reason(),
                if purged { "changed" } else { "memory" },
                "{args:?} {target}"
            );
        }
    }

    let origin = Origin::start(async |_| respond(200, &[("cache-control", "max-age=600")], "")).await;
    let sea = Seawall::start(&format!("origin.url = '{}'", origin.url())).await;
    sea.warm(&["/static/a.css"]).await;
    sea.cli(&["purge", "--url", "/static/*.css"]).await.unwrap();
    sea.expect("/static/a.css", "", "changed").await;
}

#[tokio::test]
async fn after_a_purge_of_everything_the_origin_sees_at_most_max_concurrency() {
    let sea = Stack::items("[origin]\nmax_concurrency = 8\nqueue_timeout = '1m'").await;
    let load = || {
        let ask = async |n: u32| assert_eq!(sea.get(&format!("/items/{}", n % 100 + 1)).await.status, 200);
        stream::iter(0..2_000).for_each_concurrent(100, ask)
    };
    load().await;
    sea.origin.delay(std::time::Duration::from_millis(30));
    let (purged, ()) = tokio::join!(sea.cli(&["purge", "--all"]), load());
    purged.unwrap();
    load().await;
    assert!(sea.origin.total() >= 200 && sea.origin.most_at_once() <= 8, "{}", sea.origin.most_at_once());
}

#[tokio::test]
async fn explain_names_the_route_the_tags_the_splitting_header_and_the_last_change() {
    let sea = Stack::start(ITEMS, &[], &format!("{ITEM_ROUTE}guard = 'items.id = {{id}}'")).await;
    let says = async |args: &[&str], expected: &[&str]| {
        let output = sea.cli(&[&["explain"], args].concat()).await.unwrap();
        assert!(expected.iter().all(|text| output.contains(text)) && !output.contains("secret"), "{output}");
    };
    for tenant in ["secret-a", "secret-b"] {
        sea.get_with("/items/2", &[("accept", "*/*"), ("x-tenant", tenant)]).await;
    }
    says(&["/items/2"], &["cold", "header x-tenant: 3 values"]).await;

    sea.get_with("/items/1", &[("accept", "*/*")]).await;
    says(&["/items/1"], &["/items/{id}", "items where id = \"1\"", "memory", "fresh for"]).await;
    sea.write("update items set name = 'new' where id = 1").await;
    says(&["http://api.test/items/1"], &["changed", "ago, by a change to items where id = \"1\""]).await;
    says(&["/items/1/"], &["trailing slash"]).await;
    says(&["/items/search"], &["widened"]).await;
    says(&["/items/5000"], &["cold", "no row has this key"]).await;
    says(&["/items/1", "-H", "Authorization: Bearer secret"], &["credentials"]).await;
    says(&["/items/1?api_key=secret"], &["credential api_key", "credentials"]).await;
    assert_eq!(sea.origin.total(), 3);
    let missing = || format!("/items/{}", fastrand::u32(10_000..1 << 30));
    until("the guard refuses", async || {
        sea.get_with(&missing(), &[("accept", "*/*")]).await.reason() == "guard"
    })
    .await;
    says(&["/items/5000"], &["guard: The row does not exist"]).await;
}

#[tokio::test]
async fn a_write_drops_its_own_url_whatever_parameters_the_route_ignores() {
    let sea = Stack::items("[[route]]\npath = '/items/{id}'\ndepends_on = []\nignore_query = ['utm*']").await;
    sea.warm(&["/items/1?utm"]).await;
    sea.send("PUT", "/items/1?utm", &[], "new").await;
    sea.expect("/items/1?utm", "new", "changed").await;
}

#[tokio::test]
async fn explain_sends_every_value_of_a_repeated_header() {
    let sea = Stack::items("").await;
    sea.get_with("/items/1", &[("accept", "*/*"), ("x-team", "a"), ("x-team", "b")]).await;
    let output = sea.cli(&["explain", "/items/1", "-H", "X-Team: a", "-H", "x-team: b"]).await.unwrap();
    assert!(output.contains("memory"), "{output}");
}

/// What `purge --all` prints, when run in `folder` with only these variables.
async fn purge_from(folder: &TempDir, variables: &[(&str, &str)], args: &[&str]) -> String {
    let mut run = tokio::process::Command::from(command());
    run.args(["purge", "--all"]).args(args).current_dir(folder).env_clear().envs(variables.iter().copied());
    let output = run.output().await.unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

async fn with_token() -> (Seawall, Origin, TempDir) {
    let origin = Origin::start(async |_| respond(200, &[], "")).await;
    let sea = Seawall::start(&format!("origin.url = '{}'\nadmin.token = 'sesame'", origin.url())).await;
    (sea, origin, TempDir::new().unwrap())
}

#[tokio::test]
async fn a_command_reads_no_more_of_the_config_than_it_needs() {
    let (sea, _origin, folder) = with_token().await;
    let admin = format!("127.0.0.1:{}", sea.admin_port);
    let config =
        format!("postgres.url = '${{DATABASE_URL}}'\n[admin]\nlisten = '{admin}'\ntoken = '${{TOKEN}}'");
    std::fs::write(folder.path().join("seawall.toml"), config).unwrap();
    for (variables, args, expected) in [
        (&[("SEAWALL_CONFIG", "absent.toml")][..], &["--admin", &admin, "--token", "sesame"][..], "Purged"),
        (&[("TOKEN", "sesame")], &["--config", "seawall.toml"], "Purged"),
        (&[("TOKEN", "sesame")], &[], "Purged"),
        (&[], &["--token", "sesame"], "Purged"),
        (&[], &[], "TOKEN is not set"),
        (&[], &["--config", "absent.toml"], "cannot read absent.toml"),
    ] {
        let output = purge_from(&folder, variables, args).await;
        assert!(output.contains(expected), "{variables:?} {args:?}: {output}");
    }
}

#[tokio::test]
async fn a_command_reaches_an_admin_server_behind_tls() {
    let (sea, _origin, folder) = with_token().await;
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let (cert, key) = (folder.path().join("cert.pem"), folder.path().join("key.pem"));
    std::fs::write(&cert, made.cert.pem()).unwrap();
    std::fs::write(&key, made.signing_key.serialize_pem()).unwrap();
    let config = format!("origin.url = '{}'\ntls = {{ cert = {cert:?}, key = {key:?} }}", sea.admin_url(""));
    let front = Seawall::start(&config).await;
    let args = ["--admin", &format!("https://127.0.0.1:{}/", front.port), "--token", "sesame"];
    let output = purge_from(&folder, &[("SSL_CERT_FILE", "cert.pem")], &args).await;
    assert!(output.starts_with("Purged"), "{output}");
    let output = purge_from(&folder, &[], &args).await;
    assert!(output.contains("certificate"), "{output}");
}
