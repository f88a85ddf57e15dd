use std::time::Duration;

use super::*;

const BASE: &str =
    "[origin]\nurl = \"http://127.0.0.1:3000\"\n[postgres]\nurl = \"postgres://app@db/shop\"\n";

fn parse(text: &str) -> Result<Config, ConfigError> {
    Config::parse_with("seawall.toml", text, &|name| match name {
        "DATABASE_URL" => Some("postgres://app:hunter2@db/shop".to_owned()),
        "CORES" => Some("3".to_owned()),
        _ => None,
    })
}

fn route(settings: &str) -> Route {
    parse(&format!("{BASE}[[route]]\n{settings}")).unwrap().routes.remove(0)
}

#[track_caller]
fn assert_refused(text: &str, expected: &[&str]) {
    let report = parse(text).unwrap_err().to_string();
    for part in expected {
        assert!(report.contains(part), "{part:?} is not in:\n{report}");
    }
}

#[test]
fn a_minimal_file_gets_the_documented_defaults() {
    let config = parse(BASE).unwrap();
    assert_eq!(config.listen.to_string(), "127.0.0.1:8080");
    assert_eq!((config.admin.listen.port(), Admin::default().listen.port()), (9180, 9180));
    assert_eq!(Origin::unset().max_concurrency, 128);
    assert_eq!(config.cache.memory, 256 << 20);
    assert_eq!(config.origin.unwrap().timeout, Duration::from_secs(30));
    assert_eq!((config.defaults.ttl, config.defaults.jitter), (Some(Duration::from_mins(5)), 0.4));
    assert_eq!(config.defaults.credentials, Credentials::Bypass);
}

#[test]
fn routes_take_the_defaults_they_do_not_set() {
    let config = parse(&format!(
        "{BASE}[defaults]\nttl = 'never'\ngrace = '5s'\nkey_headers = ['Referer']\nignore_query = ['utm_*']\n\
         [[route]]\npath = '/a'\ndepends_on = []\ngrace = '7s'\nkey_headers = ['User-Agent']\nignore_query = []"
    ))
    .unwrap();
    let policy = &config.routes[0].policy;
    assert_eq!((policy.ttl, policy.grace), (None, Duration::from_secs(7)));
    assert_eq!(policy.key_headers, ["referer", "user-agent"]);
    assert!(policy.ignore_query.is_empty());
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let clean = "[origin]\nurl = \"http://api:3000\"\n[postgres]\nurl = \"postgres://db/shop\"\n[cache]\n\
                 memory = \"256MiB\"\n[[route]]\npath = \"/p/{id}\"\nttl = \"5m\"\njitter = \"10%\"\n\
                 credentials = \"per_user\"\ndepends_on = [\"products.id = {id}\"]\n";
    let expected = parse(clean).unwrap();
    for (from, to) in [
        ("\n", "\r\n"),
        ("[origin]", "\u{feff}[origin]"),
        ("5m", "5 min"),
        ("5m", "300s"),
        ("5m", "5\u{a0}Minutes"),
        ("256MiB", "256 mib"),
        ("10%", "10 %"),
        ("http://api:3000", " HTTP://API:3000/ "),
        ("postgres:", "postgresql:"),
        ("per_user", "Per-User"),
        ("products.id = {id}", "Products . ID={ id }"),
        ("[\"products.id = {id}\"]", "\"products.id = {id}\""),
    ] {
        let config = parse(&clean.replace(from, to)).unwrap();
        assert_eq!(config.routes[0].fingerprint, expected.routes[0].fingerprint, "{to:?}");
        assert_eq!(config.cache.memory, expected.cache.memory, "{to:?}");
        assert_eq!(config.origin.unwrap().url.to_string(), "http://api:3000", "{to:?}");
    }
    assert_eq!(parse(&clean.replace("256MiB", "256MB")).unwrap().cache.memory, 256_000_000);
}

#[test]
fn a_file_that_is_not_utf8_is_named_as_such() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, b"\xff\xfel\0i\0").unwrap();
    assert!(Config::load(file.path()).unwrap_err().to_string().contains("save the file as UTF-8"));
}

#[test]
fn relative_paths_start_from_the_files_folder() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("seawall.toml");
    std::fs::write(&file, format!("{BASE}[tls]\ncert = 'cert.pem'\nkey = '/etc/key.pem'")).unwrap();
    let tls = Config::load(&file).unwrap().tls.unwrap();
    assert_eq!((tls.cert, tls.key), (folder.path().join("cert.pem"), "/etc/key.pem".into()));
}

#[test]
fn strings_read_the_environment() {
    let config = parse(
        "workers = '${CORES}'\n[origin]\nurl = 'http://${API:-api}:1'\n[postgres]\nurl = '${DATABASE_URL}'\n\
         [cache]\nversion = '$${CORES}'",
    )
    .unwrap();
    assert_eq!((config.workers, config.cache.version.as_str()), (3, "${CORES}"));
    assert_eq!(config.origin.unwrap().url.to_string(), "http://api:1");
    assert_eq!(config.postgres.unwrap().url.expose(), "postgres://app:hunter2@db/shop");
    assert_refused("[postgres]\nurl = '${NOWHERE}'", &["seawall.toml:2", "NOWHERE is not set"]);
}

#[test]
fn mistakes_name_their_line_and_fix() {
    let at_line_7 = |line: &str, fix: &str| {
        assert_refused(
            &format!("{BASE}[[route]]\npath = '/p/{{id}}'\n{line}\n"),
            &["seawall.toml:7", line, fix],
        );
    };
    at_line_7("depend_on = []", "did you mean `depends_on`?");
    at_line_7("depends_on = ['p.id = {ib}']", "has no {ib}");
    at_line_7("depends_on = ['p.id > {id}']", "depend on the whole table");
    at_line_7("depends_on = ['p.id = {id} or x = 1']", "list two dependencies");
    at_line_7("depends_on = ['id = {id}']", "needs its table");
    at_line_7("depends_on = ['p.id = {jwt.sub}']", "per_user");
    at_line_7("depends_on = ['p.id = {$.a[}']", "not a JSONPath");
    at_line_7("ttl = 300", "write \"300s\"");
    at_line_7("ttl = '5M'", "minutes or months");
    at_line_7("ttl = 5m", "text in quotes");
    at_line_7("ttl = “5m”", "curly quotes");
    at_line_7("max_staleness = '10ms'", "from 100ms");
    at_line_7("consistency = 'strickt'", "did you mean \"strict\"?");
    at_line_7("ignore_headers = ['Authorization']", "credentials = \"public\"");
    at_line_7("rate_limit = { limit = '10' }", "1000/10s");
    at_line_7("sql = 'select {jwt.sub}'", "does not verify tokens");
    at_line_7("sql = 'select 1; select 2'", "one statement");
    assert_refused(&format!("{BASE}workers = 2"), &["seawall.toml:5", "at the top of the file"]);
    assert_refused(&format!("name = 'My-App'\n{BASE}"), &["seawall.toml:1", "lowercase"]);
    assert_refused(&format!("listen = 8080\n{BASE}"), &["0.0.0.0:8080"]);
    assert_refused("[origin]\nurl = 'http://api/v1'", &["must end after its port"]);
    assert_refused("\n[origin]\n", &["seawall.toml:2", "`url` is missing"]);
    assert_refused("[origin]\nulr = 'http://api'", &["did you mean `url`?"]);
    assert_refused("", &["no [origin]"]);
}

#[test]
fn settings_that_need_each_other_say_so() {
    let refused = |rest: &str, expected: &str| assert_refused(&format!("{BASE}{rest}"), &[expected]);
    refused("[admin]\nlisten = '0.0.0.0:9180'", "add token");
    refused("[redis]\nsentinels = ['redis://a']", "need each other");
    refused("[redis]\nurl = 'redis://a'\ncluster = ['redis://b']", "cannot be combined");
    refused("[defaults]\npath = '/a'", "belongs in a [[route]]");
    refused("[[route]]\npath = '/a'", "has no `depends_on`");
    refused("[[route]]\npath = '/a/:id'", "write :id as {id}");
    refused("[[route]]\npath = '/a/*'", "{*name}");
    refused("[[route]]\npath = '/a'\ndepends_on = []\nguard = 'a'", "a guard must");
    refused("[[route]]\npath = '/a'\ndepends_on = []\nreturns = 'one'", "without `sql`");
    refused("[[route]]\npath = '/a'\ndepends_on = ['a.id = {?id}']\nparams = { ib = 'eq.{}' }", "reads `ib`");
    refused("[[route]]\npath = '/{a}'\ncache = false\n[[route]]\npath = '/{b}'\ncache = false", "route /{a}");
    let origin = "[origin]\nurl = 'http://api'\n";
    assert_refused(&format!("{origin}[[route]]\npath = '/a'\ndepends_on = ['a']"), &["no [postgres]"]);
    assert_refused(&format!("{origin}[redis]\nurl = 'redis://a'"), &["no [postgres]"]);
    parse(&format!("{origin}[[route]]\npath = '/a'\ndepends_on = []")).unwrap();
    parse("[postgres]\nurl = 'postgres://db'\n[[route]]\npath = '/a'\nsql = 'select 1'").unwrap();
}

#[test]
fn no_error_shows_a_password() {
    for text in [
        "[postgres]\nurl = \"postgres://app:hunter2@db/shop",
        "[postgres]\nurl = \"postgres://app:hunter2",
        "[postgres]\nurl = postgres://app:hunter2@db/shop",
        "[postgres]\nulr = 'postgres://app:hunter2@db/shop'",
        "[postgres]\nurl = 'mysql://app:hunter2@db/shop'",
        "[postgres]\nurl = 'app:hunter2@db/shop'",
        "[postgres]\nurl = 'host=db password=my hunter2'",
        "[postgres]\nurl = 'postgres://app:12/hunter2@db/shop'",
        "[postgres]\nurl = 'postgres://app:hunter2/#1@db/shop'",
        "[postgres]\nulr = 'postgres://db/shop?password=hunter2'",
        "[postgres]\npassword = 'hunter2'",
        "[postgres]\nurl = 'postgres://app:hunter2@db/shop'\nx = 1\nreplicas = ['postgres://app:hunter2@b']",
        "[postgres]\nurl = 'postgres://db'\nreplicas = [\n'postgres://app:hunter2@db:port',\n]",
        "postgres = 'postgres://app:hunter2@db/shop'",
        "listen = '${DATABASE_URL}'",
        "[origin]\nurl = '${DATABASE_URL}'",
        "[origin]\nurl = 'http://app:hunter2@api'",
        "[redis]\nurl = 'redis://hunter2@cache:port'",
        "[admin]\ntoken = hunter2",
        "[postgres]\nurl = '${NOWHERE:-hunter2}'",
        "[postgres]\nurl = '${CORES}' # hunter2",
        "[admin]\ntokn = 'hunter2'",
        "[admin]\ntokn = hunter2",
        "[admin]\nkey = 'hunter2'",
        "[admin]\ntoken = 'hunter2 é'",
        "admin = { token = 'hunter2', listen = 'x' }",
    ] {
        let report = parse(text).unwrap_err().to_string();
        assert!(!report.contains("hunter2"), "{report}");
    }
}

#[test]
fn a_printed_config_shows_no_password() {
    let config = parse(
        "[admin]\ntoken = 'a:hunter2'\n[origin]\nurl = 'http://api'\n[postgres]\nurl = '${DATABASE_URL}'\n\
         replicas = ['postgres://b/shop?password=hunter2']\n[redis]\ncluster = ['redis://:hunter2@a', 'redis://hunter2@b']",
    )
    .unwrap();
    assert!(!format!("{config:?}").contains("hunter2"));
    assert_eq!(config.postgres.unwrap().url.to_string(), "postgres://app:***@db/shop");
}

#[test]
fn dependencies_follow_sql_naming_and_sort_their_columns() {
    for (written, read) in [
        ("Currencies", "currencies"),
        ("billing.User", "billing.\"user\""),
        (r#""Billing"."Acc""t"."Id" = {id}"#, r#""Billing"."Acc""t"."Id" = {id}"#),
        ("l.order_id = {o} AND l.line = {?l}", "l.line = {?l} and order_id = {o}"),
        ("t.a = {header.X-Tenant} and b = {host}", "t.a = {header.x-tenant} and b = {host}"),
        ("t.a = 'it''s' and b = -4 and c = TRUE", "t.a = 'it''s' and b = '-4' and c = 'true'"),
        ("t.a = {$.items[*].id} and b = {jwt.org.id}", "t.a = {$.items[*].id} and b = {jwt.org.id}"),
    ] {
        let dependency: Dependency = written.parse().unwrap();
        assert_eq!(dependency.to_string(), read);
        assert_eq!(read.parse(), Ok(dependency));
    }
}

#[test]
fn patterns_pick_the_value() {
    for (pattern, text, value) in [
        ("eq.{}", "eq.7", Some("7")),
        ("eq.{}", "gt.7", None),
        ("{}-*", "12-blue-shirt", Some("12")),
        ("{}-*", "12", None),
        ("*-{}", "blue-shirt-12", Some("12")),
        ("*/{}/", "http://api/actors/3/", Some("3")),
        ("{}.example.com", "acme.example.com", Some("acme")),
        ("a{}a", "a", None),
    ] {
        assert_eq!(pattern.parse::<Pattern>().unwrap().extract(text), value, "{pattern} on {text}");
    }
    assert!(["eq.", "{}{}", "*{}", "a*b{}"].iter().all(|pattern| pattern.parse::<Pattern>().is_err()));
}

#[test]
fn braces_in_sql_are_parameters_only_outside_quotes_and_comments() {
    let sql = r#"select '{a}', E'\'{b}', "{c}", $x${d}$x$ /* /* {e} */ */ from t where a = {id} and b = {?q} or c = {id}; -- {f}"#;
    let statement: Statement = sql.parse().unwrap();
    assert_eq!(
        statement.text(),
        r#"select '{a}', E'\'{b}', "{c}", $x${d}$x$   from t where a = $1 and b = $2 or c = $1"#
    );
    assert_eq!(statement.parameters, [Source::Path("id".into()), Source::Query("q".into())]);
    assert!(route("path = '/a'\nsql = 'select 1'").infers_dependencies);
}

#[test]
fn the_fingerprint_follows_what_is_cached_and_nothing_else() {
    let base = "path = '/p/{id}'\ndepends_on = ['p.id = {id}']\n";
    let with = |line: &str| route(&format!("{base}{line}")).fingerprint;
    let changes = [
        "",
        "ttl = '1m'",
        "credentials = 'public'",
        "params = { id = '{}-*' }",
        "ignore_query = ['a']",
        "ignore_headers = ['a']",
        "not_credentials = ['a']",
        "fill_as_client = true",
        "override_origin = ['private']",
        "query = { a = 'b' }",
        "sql = 'select 1'",
    ];
    assert_eq!(changes.map(with).iter().collect::<std::collections::HashSet<_>>().len(), changes.len());
    assert_ne!(with(""), route("path = '/p/{id}'\ndepends_on = ['p']").fingerprint);
    assert_eq!(with(""), with("audit = '1%'\nrate_limit = { limit = '5/s' }"));
}

#[test]
fn a_jsonpath_that_would_take_hours_to_parse_is_refused() {
    let nested = format!("t.id = {{${}}}", "[?@".repeat(40));
    assert!(nested.parse::<super::Dependency>().unwrap_err().contains("more than 6 filters"));
}
