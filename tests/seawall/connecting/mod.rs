//! Connection strings and environments, each given to psql and to `seawall check`.

mod commands;
mod judge;
mod tls;

use seawall::demo::free_port;

use self::judge::Judge;
use self::judge::Verdict::{Fails, OnlySeawall, Since, Works};
use crate::harness::{Database, ITEMS};

#[tokio::test]
async fn urls_lead_where_they_lead_psql() {
    let mut db = Database::start(&[("listen_addresses", "127.0.0.1,::1")], ITEMS).await;
    let standby = db.server.standby(&[]).await.unwrap();
    let (sockets, name) =
        (db.server.data_dir().display().to_string(), format!("@seawall-test-{}", db.server.port()));
    let folders = if cfg!(target_os = "linux") { format!("{sockets},{name}") } else { sockets.clone() };
    db.server.configure(&[("unix_socket_directories", &folders)]).unwrap();
    db.server.restart().await.unwrap();
    db.run("create role \"a b@c\" superuser login; create role reader superuser login").await;
    db.run("alter role reader set default_transaction_read_only = on").await;
    let owner = std::os::unix::fs::MetadataExt::uid(&db.server.data_dir().metadata().unwrap());
    let owner = nix::unistd::User::from_uid(owner.into()).unwrap().unwrap().name;
    let judge = Judge::new(&db)
        .with("STANDBY", standby.port())
        .with("CLOSED", free_port().unwrap())
        .with("SOCKETS", &sockets)
        .with("ENCODED", sockets.replace('/', "%2F"))
        .with("ABSTRACT", name)
        .with("OWNER", owner);
    judge.write(
        ".pg_service.conf",
        "# ours\n[other]\nport=$CLOSED\n\n[shop]\nhost=127.0.0.1\nport=$PORT\nuser=postgres\n",
    );
    judge.write(
        "services",
        "[named]\nhost=$SOCKETS\nport=$PORT\nuser=postgres\n[broken]\nport=$PORT\npassword hunter2\n",
    );
    judge.write("pg_service.conf", "[system]\nhost=::1\nport=$PORT\nuser=postgres\n");
    #[rustfmt::skip]
    judge.try_all(&[
        ("postgres://postgres@127.0.0.1:$PORT", "", Works),
        ("postgresql://postgres@localhost:$PORT/postgres", "", Works),
        ("postgres://postgres@[::1]:$PORT/postgres", "", Works),
        ("postgres://a%20b%40c@127.0.0.1:$PORT/postgres", "", Works),
        ("postgres://?host=::1&port=$PORT&user=postgres", "", Works),
        ("postgres://x@127.0.0.1:$CLOSED/x?port=$PORT&user=postgres&dbname=postgres", "", Works),
        ("postgres://postgres@127.0.0.1:$PORT/nothing", "", Fails("\"nothing\" does not exist")),
        ("postgres://postgres@127.0.0.1:$CLOSED", "", Fails("127.0.0.1:$CLOSED: Connection refused")),
        ("postgres://postgres@127.0.0.1:$PORT?sslmode=always", "", Fails("sslmode must be one of disable, allow")),
        ("postgres://postgres@127.0.0.1:$PORT?connect_timeout=3&keepalives_idle=5&tcp_user_timeout=9000", "", Works),
        ("postgres://postgres@127.0.0.1:$PORT?connect_timeout=3s", "", OnlySeawall),
        ("postgres://postgres@127.0.0.1:$PORT?gssencmode=disable&application_name=app", "", Works),
        ("postgres://postgres@127.0.0.1:$PORT?gssencmode=require", "", Fails("does not support GSSAPI")),
        // Pairs
        ("host=127.0.0.1 port=$PORT user=postgres", "", Works),
        (r"host = '127.0.0.1'  port= $PORT user=a\ b@c dbname='post\gres' password=''", "", Works),
        ("host=127.0.0.1 port=$PORT password=my hunter2", "", Fails("pair 4 is not one of libpq's keywords")),
        // The environment
        ("postgres://", "PGHOST=127.0.0.1 PGPORT=$PORT PGUSER=reader PGDATABASE=postgres", Works),
        ("postgres://postgres@127.0.0.1", "PGPORT=$PORT", Works),
        ("postgres://postgres@127.0.0.1:$PORT/postgres", "PGPORT=$CLOSED PGUSER=x PGDATABASE=x", Works),
        ("postgres://postgres@127.0.0.1:$PORT", "PGSSLMODE=require", Fails("the server has no TLS")),
        ("postgres://postgres@127.0.0.1:$PORT", "PGSSLMODE=always", Fails("which is set by PGSSLMODE")),
        // Options
        ("postgres://postgres@127.0.0.1:$PORT?options=-c%20work_mem%3D8MB", "PGOPTIONS=--work_mem=x", Works),
        ("postgres://postgres@127.0.0.1:$PORT", "PGOPTIONS=--work_mem=x", Fails("work_mem")),
        ("postgres://postgres@127.0.0.1:$PORT", "PGTZ=Asia/Tokyo", Works),
        ("postgres://postgres@127.0.0.1:$PORT", "PGTZ=Nowhere", Fails("TimeZone")),
        // Sockets
        ("postgres:///postgres", "PGHOST=$SOCKETS PGPORT=$PORT PGUSER=postgres", Works),
        ("postgresql://postgres:hunter2@/postgres?host=$SOCKETS&port=$PORT", "", Works),
        ("postgres://postgres@$ENCODED:$PORT?sslmode=verify-full", "", Works),
        ("host=$SOCKETS port=$PORT user=postgres requirepeer=$OWNER", "", Works),
        ("host=$SOCKETS port=$PORT user=postgres requirepeer=x", "", Fails("the server runs as $OWNER")),
        #[cfg(target_os = "linux")]
        ("host=$ABSTRACT port=$PORT user=postgres", "", Works),
        // hostaddr
        ("postgres://postgres@db.invalid:$PORT?hostaddr=127.0.0.1", "", Works),
        ("port=$PORT user=postgres", "PGHOSTADDR=::1", Works),
        ("hostaddr=localhost port=$PORT", "", Fails("hostaddr must be an IP address")),
        ("host=a.invalid,b.invalid hostaddr=127.0.0.1 port=$PORT", "", Fails("one address for each host")),
        // Several hosts
        ("postgres://postgres@127.0.0.1:$CLOSED,[::1]:$PORT/postgres", "", Works),
        ("postgres://postgres@127.0.0.1:$STANDBY,127.0.0.1:$PORT", "", Fails("points at a standby")),
        ("postgres://postgres@127.0.0.1:$STANDBY,127.0.0.1:$PORT?target_session_attrs=read-write", "", Works),
        ("host=::1,$SOCKETS port=$STANDBY,$PORT user=postgres", "PGTARGETSESSIONATTRS=primary", Works),
        ("host=::1,::1 port=$PORT,$STANDBY user=postgres target_session_attrs=standby", "", Fails("points at a standby")),
        ("host=::1,::1 port=$PORT,$STANDBY user=postgres target_session_attrs=prefer-standby", "", Fails("points at a standby")),
        ("host=::1,::1 port=$PORT,$CLOSED user=postgres target_session_attrs=prefer-standby", "", Works),
        ("host=::1 port=$PORT user=reader dbname=postgres target_session_attrs=read-only", "", Works),
        ("host=::1 port=$PORT user=reader dbname=postgres target_session_attrs=read-write", "", Fails("not read-write")),
        ("host=::1,127.0.0.1 port=$PORT user=postgres load_balance_hosts=random", "", Since(16)),
        ("host=::1,::1,::1 port=$PORT,$PORT", "", Fails("one for each host")),
        // Services
        ("service=shop", "PGPORT=$CLOSED", Works),
        ("postgres://", "PGSERVICE=shop", Works),
        ("postgres://postgres@127.0.0.1:$PORT?service=other", "", Works),
        ("service=named", "PGSERVICEFILE=$HOME/services", Works),
        ("service=system", "", Works),
        ("service=broken", "PGSERVICEFILE=$HOME/services", Fails("line 7 is not of the form keyword=value")),
        ("service=nothing port=$PORT", "", Fails("is in no service file")),
        // What other clients write
        ("postgres://postgres@127.0.0.1:$PORT?pgbouncer=false&ssl-mode=DISABLE", "PGSSLMODE=require", OnlySeawall),
        ("postgres://postgres@127.0.0.1:$PORT?options=-c+work_mem%3D8MB+-c+jit=off&options[geqo]=off", "", OnlySeawall),
    ]).await;
}

#[tokio::test]
async fn passwords_are_found_and_sent_as_psql_does() {
    let roles = [
        ("scram", "hunter2"),
        ("clear", "hunter2"),
        ("signs", r"hunter2:\?#@+"),
        ("emoji", "hunter2🔑\u{a0}"),
        ("hebrew", "hunter2שלום"),
        ("ligature", "hunter2ﬁ\u{ad}"),
        // Unicode 3.2 lacks this letter, whose normal form is `a`.
        ("recent", "hunter2ᵃ"),
    ];
    let roles =
        roles.map(|(name, password)| format!("create role {name} superuser login password '{password}';"));
    let md5 = "set password_encryption = md5; create role md5 superuser login password 'hunter2';";
    let mut db = Database::start(&[], &format!("{ITEMS} {} {md5}", roles.concat())).await;
    // The verifier of `hunter2` after 100,001 iterations. Only Postgres 16 and newer can be told to make one.
    db.run("create role slow superuser login password 'SCRAM-SHA-256$100001:c2FsdA==$MiYfA3lXYwwnUZj1EwLznQLzMOrh3QcGCsXPkPPwgZw=:4DBwVj7PrOlD2slgyfNFcoeKyTRaVJZ+x057Q3/thWE='").await;
    let rules = "host all postgres all trust\nhost all clear all password\nhost all md5 all md5\n\
                 host all all all scram-sha-256\n";
    db.server.write_file("pg_hba.conf", rules).unwrap();
    db.server.restart().await.unwrap();
    let judge = Judge::new(&db).with("AT", format!("127.0.0.1:{}/postgres", db.server.port()));
    let lines = "# ours\n*:1:*:scram:wrong\n127.0.0.1:$PORT:postgres:scram:hunter2\r\n*:*:*:signs:hunter2\\:\\\\?#@+\n";
    judge.write(".pgpass", lines);
    judge.write("passwords", "db.invalid:*:*:*:hunter2\n");
    let open = judge.write("open", "*:*:*:*:hunter2\n");
    std::fs::set_permissions(open, std::os::unix::fs::PermissionsExt::from_mode(0o644)).unwrap();
    #[rustfmt::skip]
    judge.try_all(&[
        ("postgres://scram:hunter2@$AT", "", Works),
        ("postgres://md5:hunter2@$AT", "", Works),
        ("postgres://clear:hunter2@$AT", "", Works),
        ("postgres://slow:hunter2@$AT", "", Works),
        ("postgres://scram:hunter2x@$AT", "", Fails("password authentication failed")),
        ("postgres://md5@$AT", "", Fails("asks for the password of role md5")),
        ("postgres://md5@$AT", "PGPASSWORD=hunter2", Works),
        ("postgres://signs:hunter2:\\?#%40+@$AT", "", Works),
        ("postgres://signs@$AT?password=hunter2:%5C?#@+", "", Works),
        ("postgres://signs:hunter2:%5C%3F%23@+@$AT", "", OnlySeawall),
        // SASLprep
        ("postgres://emoji:hunter2🔑%C2%A0@$AT", "", Works),
        ("postgres://hebrew:hunter2שלום@$AT", "", Works),
        ("postgres://ligature:hunter2ﬁ%C2%AD@$AT", "", Works),
        ("postgres://ligature:hunter2fi@$AT", "", Works),
        ("postgres://recent:hunter2ᵃ@$AT", "", Works),
        // Password files
        ("postgres://scram@$AT", "", Works),
        ("postgres://signs@$AT", "", Works),
        ("postgres://md5@$AT?host=db.invalid&hostaddr=127.0.0.1&passfile=$HOME/passwords", "", Works),
        ("postgres://md5@$AT", "PGPASSFILE=$HOME/passwords", Fails("asks for the password")),
        ("postgres://md5@$AT", "PGPASSFILE=$HOME/open", Fails("chmod 600")),
        // What the client insists on
        ("postgres://scram@$AT?require_auth=md5,scram-sha-256", "", Since(16)),
        ("postgres://scram@$AT?require_auth=!password", "", Since(16)),
        ("postgres://clear:hunter2@$AT?require_auth=!password", "", Fails("require_auth rules out")),
        ("postgres://postgres@$AT?require_auth=scram-sha-256", "", Fails("authentication is none")),
        ("postgres://scram@$AT?require_auth=!md5,password", "", Fails("require_auth must list")),
        ("postgres://scram@$AT?channel_binding=require", "", Fails("the connection has no TLS")),
    ]).await;
}

#[tokio::test]
async fn a_server_that_asks_for_gssapi_or_is_no_postgres_is_named() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let answers: [(&[u8], &str); 3] = [
        (b"R\0\0\0\x08\0\0\0\x07", "GSSAPI or SSPI, which seawall does not support"),
        (b"R\0\0\0\x15\0\0\0\x0aOAUTHBEARER\0\0", "OAuth, which seawall does not support"),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "not in Postgres's protocol"),
    ];
    for (answer, cause) in answers {
        let server = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("postgres://app@{}?sslmode=disable", server.local_addr().unwrap());
        let serve = async {
            let (mut client, _) = server.accept().await.unwrap();
            client.write_all(answer).await.unwrap();
            client.read_to_end(&mut Vec::new()).await.unwrap();
        };
        let database = seawall::postgres::Database::new(&url).unwrap();
        let problem = tokio::join!(database.connect(), serve).0.unwrap_err().to_string();
        assert!(problem.contains(cause), "{problem}");
    }
}
