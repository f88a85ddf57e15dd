//! A key's canonical form agrees with Postgres's own equality, on seeded random spellings of each supported type.
//!
//! `SEAWALL_SEED` picks other spellings.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use seawall::postgres::KeyType;
use sqlx::AssertSqlSafe;

use crate::harness::{Database, Origin, Seawall, base_config, merge, respond, until};

const SPELLINGS: usize = 120;

const SCHEMA: &str = "create extension citext; create type mood as enum ('sad', 'Sad', 'o k', 'glåd');
    create domain code as char(6); create domain positive as int check (value > 0)";

type Speller = fn(&mut Rng) -> String;

const TYPES: [(&str, KeyType, Speller); 17] = [
    ("int2", KeyType::Number, number),
    ("int8", KeyType::Number, number),
    ("positive", KeyType::Number, number),
    ("numeric", KeyType::Number, number),
    ("numeric(45, 2)", KeyType::Number, number),
    ("uuid", KeyType::Uuid, uuid),
    ("text", KeyType::Text, word),
    ("varchar", KeyType::Text, word),
    ("mood", KeyType::Text, |rng| join(rng, &[&["sad", "Sad", "SAD", "o k", "glåd"]])),
    ("char(6)", KeyType::PaddedText, word),
    ("code", KeyType::PaddedText, word),
    ("citext", KeyType::CaselessText, word),
    ("citext collate und", KeyType::CaselessText, word),
    ("citext collate tr", KeyType::CaselessText, word),
    ("citext collate lt", KeyType::CaselessText, word),
    ("bool", KeyType::Boolean, |rng| {
        join(rng, &[&["t", "TRUE", "1", "on", "y", "F", "false", "0", "no"], &["", "", " "]])
    }),
    ("date", KeyType::Date, |rng| {
        join(
            rng,
            &[
                &["2024-", "0024-", "24-", "12024-"],
                &["01-", "02-", "2-"],
                &["01", "02", "2", "30"],
                &["", "", "", " BC"],
            ],
        )
    }),
];

/// A server that by default prints dates in another way than seawall reads them.
async fn database() -> Database {
    let db = Database::start(&[("datestyle", "German")], SCHEMA).await;
    for locale in ["und", "tr", "lt"] {
        db.icu_collation(locale, &format!("locale = '{locale}'")).await;
    }
    db
}

/// One choice from each list.
fn join(rng: &mut Rng, parts: &[&[&str]]) -> String {
    parts.iter().map(|choices| *rng.choice(*choices).unwrap()).collect()
}

fn number(rng: &mut Rng) -> String {
    let digits = ["0", "7", "70", "9223372036854775807", "170141183460469231731687303715884105728"];
    join(
        rng,
        &[&["", "", "+", "-", " "], &["", "00"], &digits, &["", "", "", ".", ".00", ".5", "e1", "_0", " "]],
    )
}

fn uuid(rng: &mut Rng) -> String {
    let (dash, last) = (join(rng, &[&["-", ""]]), rng.u8(..4));
    let text = ["a0eebc99", "9c0b", "4ef8", "bb6d", &format!("6bb9bd380a1{last}")].join(&dash);
    let text: String = text.chars().map(|c| if rng.bool() { c.to_ascii_uppercase() } else { c }).collect();
    if rng.bool() { format!("{{{text}}}") } else { text }
}

fn word(rng: &mut Rng) -> String {
    let letters =
        ["i", "I", "ı", "İ", "Ì", "ì", "i\u{307}", "σ", "ς", "Σ", "ß", "ẞ", "k", "\u{212a}", "'", "\\"];
    join(rng, &[&["a", "A", "α", " "], &letters, &["", "", " ", "  ", "\u{301}"]])
}

fn form(key_type: KeyType, text: &str) -> Option<Vec<u8>> {
    let mut out = Default::default();
    key_type.canonical(text, &mut out).map(|()| out.to_vec())
}

/// Makes table `t{index}` with a row for each spelling that Postgres accepts. Returns the sets that it holds equal.
async fn equal_spellings(db: &Database, index: usize) -> Vec<Vec<String>> {
    let seed = std::env::var("SEAWALL_SEED").map_or(1, |seed| seed.parse().unwrap());
    let ((name, _, spell), mut rng) = (TYPES[index], Rng::with_seed(seed + index as u64));
    let mut sql = db.session(&format!("create table t{index} (spelling text primary key, k {name})")).await;
    let cast = name.split(" collate").next().unwrap();
    // A cast that rounds gives another value, which `=` with the spelling would not find.
    let exact = cast.replace("(45, 2)", "");
    let insert = format!(
        "insert into t{index} select $1, $1::text::{cast} where $1::text::{cast} = $1::text::{exact}"
    );
    let insert =
        if name == "mood" { format!("insert into t{index} select $1, $1::text::mood") } else { insert };
    for spelling in (0..SPELLINGS).map(|_| spell(&mut rng)).collect::<BTreeSet<_>>() {
        if let Err(error) =
            sqlx::query(AssertSqlSafe(insert.as_str())).bind(spelling).execute(&mut sql.0).await
        {
            let code = error.as_database_error().unwrap().code().unwrap();
            assert!(code.starts_with("22") || code == "23514", "{name}: {error}");
        }
    }
    let sets = AssertSqlSafe(format!("select array_agg(spelling) from t{index} group by k"));
    sqlx::query_scalar(sets).fetch_all(&mut sql.0).await.unwrap()
}

#[tokio::test]
async fn spellings_that_postgres_holds_equal_share_a_form() {
    let db = database().await;
    for (index, (name, key_type, _)) in TYPES.into_iter().enumerate() {
        let mut owners = BTreeMap::new();
        for set in equal_spellings(&db, index).await {
            let forms: BTreeSet<_> = set.iter().filter_map(|spelling| form(key_type, spelling)).collect();
            assert!(forms.len() <= 1, "{name}: {set:?}");
            // Only caseless text, which must suit every locale, may join what Postgres keeps apart.
            let other = forms.first().and_then(|form| owners.insert(form.clone(), set.clone()));
            assert!(other.is_none() || key_type == KeyType::CaselessText, "{name}: {set:?} and {other:?}");
        }
        assert!(owners.len() >= 2, "{name} has too few forms to tell");
    }
}

/// The scan and the stream each send a value as Postgres prints it, and neither as it was spelt.
#[tokio::test]
async fn the_scan_and_the_stream_name_a_row_by_each_of_its_spellings() {
    let db = database().await;
    let (mut routes, mut targets) = (String::new(), vec![]);
    for (index, (_, key_type, _)) in TYPES.into_iter().enumerate() {
        let key = format!("'t{index}.k = {{?k}}'");
        routes += &format!("[[route]]\npath = '/{index}'\ndepends_on = [{key}]\nguard = {key}\n");
        let spellings = equal_spellings(&db, index).await.concat().into_iter();
        let exact = spellings.filter(|spelling| form(key_type, spelling).is_some()).take(25);
        targets.extend(exact.map(|k| format!("/{index}?k={}", utf8_percent_encode(&k, NON_ALPHANUMERIC))));
        db.run(&format!("alter table t{index} replica identity full")).await;
    }
    let origin = Origin::start(async |_| respond(200, &[], "row")).await;
    let sea = Seawall::start(&merge(&base_config(&db, &origin), &routes)).await;
    sea.live().await;
    for target in &targets {
        sea.expect(target, "row", "cold").await;
    }
    for index in 0..TYPES.len() {
        db.run(&format!("update t{index} set k = k")).await;
    }
    sea.caught_up().await;
    for target in &targets {
        sea.expect(target, "row", "changed").await;
    }
    // No guard has had to learn from the origin that it was wrong.
    until("seawall is still live", async || sea.status().await["state"] == "live").await;
}
