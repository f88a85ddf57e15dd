//! Every `sslmode`, against the kinds of certificate that servers have.

use super::judge::Judge;
use super::judge::Verdict::{Fails, OnlySeawall, Since, Works};
use crate::harness::{Database, ITEMS};

/// Each role's name says how it may log in. `$TO` is the server, as `localhost`.
pub async fn server() -> (Database, Judge) {
    let roles = ["tls", "plain", "holder", "scram"];
    let roles = roles.map(|role| format!("create role {role} superuser login password 'hunter2🔑';"));
    let db = Database::start(&[], &format!("{ITEMS} {}", roles.concat())).await;
    let judge =
        Judge::new(&db).with("TO", format!("host=localhost port={} dbname=postgres", db.server.port()));
    let mut script = tokio::process::Command::new("sh");
    let made = script
        .args(["-c", include_str!("certificates.sh")])
        .current_dir(judge.home())
        .output()
        .await
        .unwrap();
    assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
    let rules = "host all,replication postgres all trust\nhostssl all tls all trust\nhostnossl all plain all trust\n\
                 hostssl all holder all cert\nhostssl all scram all scram-sha-256\n";
    db.server.write_file("pg_hba.conf", rules).unwrap();
    db.server.write_file("root.crt", std::fs::read(judge.home().join("root.crt")).unwrap()).unwrap();
    db.server.configure(&[("ssl", "on"), ("ssl_ca_file", "root.crt")]).unwrap();
    (db, judge)
}

/// Restarts the server with one of the certificates of `certificates.sh`.
pub async fn show(db: &mut Database, judge: &Judge, name: &str) {
    for kind in ["crt", "key"] {
        let contents = std::fs::read(judge.home().join(format!("{name}.{kind}"))).unwrap();
        db.server.write_file(format!("server.{kind}"), contents).unwrap();
    }
    db.server.restart().await.unwrap();
}

#[tokio::test]
async fn tls_parameters_mean_what_they_do_to_psql() {
    let (mut db, judge) = server().await;
    show(&mut db, &judge, "modern").await;
    let direct = if judge.version().await >= 17 { Works } else { Fails("the TLS handshake failed") };
    #[rustfmt::skip]
    judge.try_all(&[
        ("$TO user=tls sslmode=disable", "", Fails("no pg_hba.conf entry")),
        ("$TO user=tls sslmode=allow", "", Works),
        ("$TO user=tls", "", Works),
        ("$TO user=plain", "", Works),
        ("$TO user=plain sslmode=require", "", Fails("no pg_hba.conf entry")),
        ("$TO user=plain", "PGREQUIRESSL=1", Fails("no pg_hba.conf entry")),
        ("postgres://plain@localhost:$PORT/postgres?ssl=true", "", Fails("no pg_hba.conf entry")),
        ("$TO user=tls sslmode=require sslsni=0 ssl_max_protocol_version=TLSv1.2", "", Works),
        ("$TO user=tls sslmode=require sslnegotiation=direct", "", direct),
        ("$TO user=tls sslnegotiation=direct", "", Fails("at least require")),
        // Authorities
        ("$TO user=tls sslmode=require sslrootcert=other.crt", "", Fails("no trusted authority signed it")),
        ("$TO user=tls sslmode=require sslrootcert=nothing.crt", "", Works),
        ("$TO user=tls sslmode=verify-ca sslrootcert=nothing.crt", "", Fails("cannot read sslrootcert nothing.crt")),
        ("$TO user=tls sslmode=verify-ca sslrootcert=root.crt host=x.invalid hostaddr=127.0.0.1", "", Works),
        ("$TO user=tls sslmode=verify-full", "HOME=$HOME/with", Works),
        ("$TO user=tls sslrootcert=system", "SSL_CERT_FILE=root.crt", Works),
        ("$TO user=tls sslmode=verify-full sslrootcert=system", "SSL_CERT_FILE=root.crt", Since(16)),
        ("$TO user=tls sslmode=verify-full sslrootcert=system", "SSL_CERT_FILE=other.crt", Fails("no trusted authority")),
        ("$TO user=tls sslmode=verify-ca sslrootcert=system", "", Fails("must be verify-full")),
        ("$TO user=tls sslmode=verify-full", "SSL_CERT_FILE=root.crt", OnlySeawall),
        // Names
        ("$TO user=tls sslmode=verify-full host=127.0.0.1", "PGSSLROOTCERT=root.crt", Since(15)),
        ("$TO user=tls sslmode=verify-full host=a.db.invalid hostaddr=127.0.0.1", "PGSSLROOTCERT=root.crt", Works),
        ("$TO user=tls sslmode=verify-full host=ignored.invalid hostaddr=127.0.0.1", "PGSSLROOTCERT=root.crt",
            Fails("not for ignored.invalid, but for: localhost, *.db.invalid, 127.0.0.1")),
        ("hostaddr=127.0.0.1 port=$PORT sslmode=verify-full", "PGSSLROOTCERT=root.crt", Fails("needs a host")),
        // Revocation
        ("$TO user=tls sslmode=verify-ca sslrootcert=root.crt sslcrl=empty.crl", "", Works),
        ("$TO user=tls sslmode=verify-ca sslrootcert=root.crt sslcrl=revoked.crl", "", Fails("has been revoked")),
        ("$TO user=tls sslmode=verify-ca sslrootcert=root.crt sslcrldir=lists", "", Fails("has been revoked")),
        // The client's certificate, which is of version 1
        ("$TO user=holder sslcert=client.crt sslkey=client.key", "", Works),
        ("$TO user=holder", "PGSSLCERT=client.crt PGSSLKEY=client.der", Works),
        ("$TO user=holder", "HOME=$HOME/with", Works),
        ("$TO user=holder sslcertmode=disable", "HOME=$HOME/with", Fails("requires a valid client certificate")),
        ("$TO user=holder sslcert=client.crt sslkey=encrypted.key sslpassword=hunter2", "", Works),
        ("$TO user=holder sslcert=client.crt sslkey=encrypted.key sslpassword=hunter22", "", Fails("does not decrypt")),
        // Channel binding
        ("$TO user=scram password=hunter2🔑 channel_binding=require", "", Works),
        ("$TO user=scram password=hunter2🔑 channel_binding=disable", "", Works),
        ("$TO user=scram password=hunter2", "", Fails("password authentication failed")),
        ("$TO user=tls channel_binding=require", "", Fails("does not offer SCRAM with channel binding")),
    ]).await;

    db.server.configure(&[("ssl_max_protocol_version", "TLSv1.2")]).unwrap();
    db.server.restart().await.unwrap();
    #[rustfmt::skip]
    judge.try_all(&[
        ("$TO user=plain ssl_min_protocol_version=TLSv1.3", "", Works),
        ("$TO user=tls ssl_min_protocol_version=TLSv1.3", "", Fails("Before that, the TLS handshake failed")),
    ]).await;
}

#[tokio::test]
async fn certificates_are_judged_as_psql_judges_them() {
    let (mut db, judge) = server().await;
    let unknown = Fails("no trusted authority signed it");
    #[rustfmt::skip]
    let table: [(&str, &[_]); 6] = [
        ("own", &[
            ("$TO user=tls sslmode=verify-full sslrootcert=own.crt", "", Works),
            ("$TO user=tls sslmode=verify-full sslrootcert=own.crt host=127.0.0.1", "", Fails("not for 127.0.0.1")),
            ("$TO user=tls sslmode=verify-ca sslrootcert=root.crt", "", unknown),
            ("$TO user=tls sslmode=require", "HOME=$HOME/with", unknown),
            ("$TO user=scram password=hunter2🔑 channel_binding=require", "", Works),
        ]),
        ("old", &[
            ("$TO user=tls sslmode=require", "", Works),
            ("$TO user=tls sslmode=require ssl_max_protocol_version=TLSv1.2", "", Works),
            ("$TO user=tls sslmode=verify-full sslrootcert=root.crt", "", Works),
            ("$TO user=tls sslmode=verify-ca sslrootcert=other.crt", "", unknown),
        ]),
        ("common", &[
            ("$TO user=tls sslmode=verify-full sslrootcert=root.crt", "", Works),
            ("$TO user=tls sslmode=verify-ca sslrootcert=root.crt sslcrl=empty.crl", "", Fails("no current list")),
        ]),
        ("unvouched", &[("$TO user=tls sslmode=verify-ca sslrootcert=root.crt", "", unknown)]),
        ("outside", &[
            ("$TO user=tls sslmode=verify-full sslrootcert=root.crt host=x.invalid hostaddr=127.0.0.1", "", Fails("not for x.invalid")),
        ]),
        ("expired", &[
            ("$TO user=tls sslmode=require", "", Works),
            ("$TO user=tls sslmode=verify-ca sslrootcert=root.crt", "", Fails("has expired")),
        ]),
    ];
    for (certificate, cases) in table {
        show(&mut db, &judge, certificate).await;
        judge.try_all(cases).await;
    }
}
