//! SQL routes have the settings that psql has.

use tokio::process::Command;

use crate::harness::{Database, Seawall};
use crate::sql_routes::config;

const SHOWN: &str = "select timestamptz '2020-06-01 23:30Z' as at, (timestamptz '2020-06-01 23:30Z')::date::text as day, \
    date '01/02/2020' as read, 0.1::float8 + 0.2 as sum, interval '1 day 2 hours' as span";

#[tokio::test]
async fn the_time_zone_and_the_style_of_dates_and_numbers_are_those_of_psql() {
    let server = [("timezone", "Asia/Tokyo"), ("datestyle", "SQL, DMY"), ("extra_float_digits", "0")];
    let roles =
        "create role web login; create role other login; alter role other set timezone = 'Africa/Cairo'";
    let db = Database::start(&server, roles).await;
    let web = db.url_as("web");
    let options = format!("{web}?options=-c%20TimeZone%3DPacific/Fiji%20--datestyle%3DPostgres,%5C%20DMY");
    let cases: &[(&str, &str, &[_])] = &[
        ("", &web, &[]),
        (
            "alter database postgres set timezone = 'America/Lima'; alter database postgres set datestyle = 'ISO, MDY'",
            &web,
            &[],
        ),
        ("alter role web set timezone = 'Asia/Kolkata'; alter role web set datestyle = German", &web, &[]),
        (
            "alter role web in database postgres set timezone = 'Europe/Oslo'; alter role web set intervalstyle = iso_8601",
            &web,
            &[],
        ),
        ("", &options, &[]),
        ("", &web, &[("PGOPTIONS", "-ctimezone=Asia/Dubai -c extra_float_digits=-3")]),
        ("", &options, &[("PGTZ", "America/Denver"), ("PGDATESTYLE", "MDY")]),
    ];
    let mut answers = vec![];
    for &(change, url, variables) in cases {
        db.run(change).await;
        let mut psql = Command::new(db.server.program("psql"));
        psql.args(["-XAt", "-d", url, "-c", &format!("select row_to_json(shown) from ({SHOWN}) shown")]);
        let expected =
            String::from_utf8(psql.envs(variables.iter().copied()).output().await.unwrap().stdout).unwrap();
        let route =
            format!("postgres.url = '{url}'\n[[route]]\npath = '/'\nsql = \"{SHOWN}\"\nreturns = 'one'");
        let sea = Seawall::start_in(&config(&db, &route), variables).await;
        assert_eq!(sea.get("/").await.text(), expected.trim(), "{change} {url} {variables:?}");
        assert!(!answers.contains(&expected), "{expected}");
        answers.push(expected);
    }
}
