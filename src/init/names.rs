//! Guesses which table a word in a URL or a response stands for.

use std::collections::HashMap;

use crate::postgres::Outline;

/// The singular words of a name in any case style: `orderLines`, `order-line` and `ORDER_LINES` all give the same.
pub fn words(name: &str) -> Vec<String> {
    spelling(name).iter().map(|word| stem(word)).collect()
}

/// The words of a name in any case style, as they are spelt.
fn spelling(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut after_lower = false;
    for character in name.chars() {
        if character.is_uppercase() && after_lower {
            spaced.push(' ');
        }
        after_lower = character.is_lowercase();
        spaced.extend(character.to_lowercase());
    }
    spaced.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).map(Into::into).collect()
}

/// Not always a word, but the same for a noun's singular and plural.
fn stem(word: &str) -> String {
    let word = match word {
        "people" => "person",
        "children" => "child",
        word => word,
    };
    let stem = word.trim_end_matches('s');
    // Only after these letters can an `e` be the plural's. In `states` it is the noun's, and `stats` is another.
    let without_e = stem.strip_suffix('e').filter(|rest| rest.ends_with(['s', 'x', 'z', 'h', 'o', 'i']));
    let stem = without_e.map_or(stem, |rest| rest.trim_end_matches('s'));
    let stem = stem.strip_suffix('y').map_or_else(|| stem.to_owned(), |stem| format!("{stem}i"));
    if stem.len() < 2 { word.to_owned() } else { stem }
}

/// Ways to compare two names, the strictest first.
const READINGS: [fn(&str) -> Vec<String>; 2] = [spelling, words];

/// A schema's tables, with each name read once.
pub struct Tables<'a> {
    pub all: &'a [&'a Outline],
    /// By the words skipped, the index into `READINGS`, and the words that are left.
    by_name: HashMap<(usize, usize, String), Vec<&'a Outline>>,
}

impl<'a> Tables<'a> {
    pub fn new(all: &'a [&'a Outline]) -> Self {
        let mut by_name: HashMap<_, Vec<_>> = HashMap::new();
        for &table in all {
            for (reading, read) in READINGS.iter().enumerate() {
                let own = read(&table.name.name);
                for skip in 0..own.len().min(2) {
                    by_name.entry((skip, reading, own[skip..].concat())).or_default().push(table);
                }
            }
        }
        Self { all, by_name }
    }

    /// The table of that name, or else the only one that has it behind a prefix, as Django's `shop_product` does.
    pub fn called(&self, name: &str) -> Option<&'a Outline> {
        let called = |skip: usize| {
            let mut readings = READINGS.iter().enumerate();
            readings.find_map(|(reading, read)| self.by_name.get(&(skip, reading, read(name).concat())))
        };
        called(0).or_else(|| called(1).filter(|found| found.len() == 1))?.first().copied()
    }
}

/// The column that a path parameter after the table's name stands for.
pub fn column_called<'a>(parameter: &str, table: &'a Outline) -> Option<&'a String> {
    let same = |skip: usize| {
        READINGS.iter().find_map(|read| {
            let wanted = read(parameter)[skip..].concat();
            table.columns.iter().find(|column| read(column).concat() == wanted)
        })
    };
    let (wanted, own) = (words(parameter), words(&table.name.name));
    let prefix = wanted.iter().take_while(|word| own.contains(word)).count();
    let bare = &wanted[prefix..];
    let primary = table.keys.first().and_then(|key| match &key[..] {
        [only] => Some(only),
        // A partitioned table's key must also hold the column that it is partitioned by.
        key => key.iter().find(|column| words(column).iter().all(|word| own.contains(word) || word == "id")),
    });
    same(0).or_else(|| same(prefix)).or(primary.filter(|_| bare == ["id"] || bare == ["pk"]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn number_and_case_style_make_no_difference() {
        for (a, b) in [
            ("categories", "category"),
            ("addresses", "address"),
            ("statuses", "status"),
            ("movies", "movie"),
            ("boxes", "box"),
            ("keys", "key"),
            ("courses", "course"),
            ("caches", "cache"),
            ("heroes", "hero"),
            ("employees", "employee"),
            ("people", "Person"),
            ("order-lines", "OrderLine"),
        ] {
            assert_eq!(words(a), words(b));
        }
        assert_ne!(words("film"), words("film_actor"));
    }
}
