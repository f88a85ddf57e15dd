//! The docs say what the code does.

use std::path::Path;

use seawall::config::{self, Config};
use seawall::route::known::{self, List};

fn page(name: &str) -> (std::path::PathBuf, String) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs").join(name);
    let text = std::fs::read_to_string(&path).expect("the page exists");
    (path, text)
}

fn table(lists: &[List]) -> String {
    let row = |(purpose, names): &(&str, &str)| {
        format!("| {purpose} | `{}` |\n", names.split_whitespace().collect::<Vec<_>>().join("` `"))
    };
    "| Purpose | Names |\n|---|---|\n".to_owned() + &lists.concat().iter().map(row).collect::<String>()
}

#[test]
fn the_reference_lists_every_setting_and_known_name() {
    let (path, written) = page("configuration.md");
    let mut tables = config::reference();
    tables.extend([
        ("harmless headers", table(&[known::HARMLESS_HEADERS])),
        ("client headers", table(&[known::CLIENT_HEADERS, known::ADDRESS_HEADERS])),
        (
            "credential parameters",
            table(&[
                known::CREDENTIAL_PARAMETERS,
                known::POSSIBLE_CREDENTIAL_PARAMETERS,
                known::PAGING_WORDS,
            ]),
        ),
        ("token headers", table(&[known::TOKEN_HEADERS, known::DESCRIPTIVE_ENDINGS])),
        ("steering headers", table(&[known::STEERING_HEADERS])),
        ("credential headers", table(&[known::CREDENTIAL_HEADERS, known::CREDENTIAL_WORDS])),
        ("harmless cookies", table(&[known::HARMLESS_COOKIES])),
    ]);
    let expected = tables.iter().fold(written.clone(), |text, (name, table)| {
        let (start, end) = (format!("<!-- {name} -->\n"), "<!-- end -->");
        let (before, rest) = text.split_once(&start).unwrap_or_else(|| panic!("the page has no {start}"));
        format!("{before}{start}{table}{end}{}", rest.split_once(end).unwrap().1)
    });
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(&path, &expected).unwrap();
    }
    assert!(page("configuration.md").1 == expected, "run: UPDATE_DOCS=1 cargo test reference");
}

#[test]
fn every_example_config_loads() {
    let text = page("configuration.md").1;
    let examples: Vec<_> =
        text.split("```toml\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
    assert!(!examples.is_empty());
    for example in examples {
        let mut config = example.to_owned();
        for (section, url) in [("[origin]", "http://api"), ("[postgres]", "postgres://db")] {
            if !example.contains(section) {
                config += &format!("{section}\nurl = '{url}'\n");
            }
        }
        Config::parse_with("example", &config, &|_| Some("postgres://db".into())).unwrap();
    }
}
