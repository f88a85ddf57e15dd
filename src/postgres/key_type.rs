//! Canonical forms of column values.
//!
//! Values that Postgres holds equal must get the same form. Unequal values may share one too, which only
//! invalidates more. Text that might mean anything else to Postgres or to an origin gets no form.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

pub type Canonical = SmallVec<u8, 64>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum KeyType {
    Number,
    Uuid,
    Text,
    /// `char(n)`, which ignores trailing spaces.
    PaddedText,
    /// `citext`.
    CaselessText,
    Boolean,
    Date,
}

impl KeyType {
    /// From `pg_type`'s name and kind for a base type, and whether the column's collation is deterministic.
    pub fn of(name: &str, is_enum: bool, deterministic: bool) -> Option<Self> {
        Some(match name {
            _ if !deterministic => return None,
            _ if is_enum => Self::Text,
            "int2" | "int4" | "int8" | "numeric" => Self::Number,
            "uuid" => Self::Uuid,
            "text" | "varchar" => Self::Text,
            "bpchar" => Self::PaddedText,
            "citext" => Self::CaselessText,
            "bool" => Self::Boolean,
            "date" => Self::Date,
            _ => return None,
        })
    }

    pub fn canonical(self, text: &str, out: &mut Canonical) -> Option<()> {
        match self {
            Self::Number => number(text, out)?,
            Self::Uuid => out.extend_from_slice_copy(uuid::Uuid::try_parse(text).ok()?.as_bytes()),
            Self::Text => out.extend_from_slice_copy(text.as_bytes()),
            Self::PaddedText => out.extend_from_slice_copy(text.trim_end_matches(' ').as_bytes()),
            Self::CaselessText => caseless(text, out),
            Self::Boolean => out.push(match text.to_ascii_lowercase().as_str() {
                "t" | "true" | "1" => 1,
                "f" | "false" | "0" => 0,
                _ => return None,
            }),
            Self::Date => {
                let fits = |(byte, mask): (u8, u8)| byte == mask || mask == b'0' && byte.is_ascii_digit();
                (text.len() == 10 && text.bytes().zip(*b"0000-00-00").all(fits)).then_some(())?;
                out.extend_from_slice_copy(text.as_bytes());
            }
        }
        Some(())
    }
}

/// Keeps the whole part only. Origins round or cut a fraction in their own ways (`7.5` is row 7 to Rails),
/// so a value with one has no form, unless it is zero.
fn number(text: &str, out: &mut Canonical) -> Option<()> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let value: i128 = whole.parse().ok()?;
    fraction.bytes().all(|digit| digit == b'0').then(|| out.extend_from_slice_copy(&value.to_le_bytes()))
}

/// `citext` compares `lower()` in the database's locale. Folding down and then up joins all that any locale
/// joins, such as Turkish dotless i and Greek final sigma; Turkish and Lithuanian also add or drop marks.
fn caseless(text: &str, out: &mut Canonical) {
    for folded in text.chars().flat_map(char::to_lowercase).flat_map(char::to_uppercase) {
        let folded = match folded {
            '\u{300}'..='\u{36f}' => continue,
            'Ì' | 'Í' | 'Ĩ' => 'I',
            other => other,
        };
        out.extend_from_slice_copy(folded.encode_utf8(&mut [0; 4]).as_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::KeyType::*;
    use super::*;

    fn form(key_type: KeyType, text: &str) -> Option<Canonical> {
        let mut out = Canonical::new();
        key_type.canonical(text, &mut out).map(|()| out)
    }

    #[test]
    fn spellings_of_one_value_share_a_form() {
        for (key_type, a, b) in [
            (Number, "007", "7"),
            (Number, "+7.00", "7"),
            (Number, "-0", "0"),
            (Uuid, "{A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11}", "a0eebc999c0b4ef8bb6d6bb9bd380a11"),
            (PaddedText, "ab  ", "ab"),
            (CaselessText, "İstanbul", "istanbul"),
            (CaselessText, "\u{212a}ΟΣ", "kος"),
            (Boolean, "TRUE", "t"),
        ] {
            assert!(form(key_type, a).is_some());
            assert_eq!(form(key_type, a), form(key_type, b), "{a} and {b}");
        }
        assert_ne!(form(Text, "ab "), form(Text, "ab"));
    }

    #[test]
    fn doubtful_text_has_no_form() {
        for text in ["search", "", "7.5", "1e3", "0x10", " 7", "1_000", "7-blue"] {
            assert_eq!(form(Number, text), None, "{text}");
        }
        assert_eq!(form(Date, "1/2/2024"), None);
        assert_eq!(form(Uuid, "a0ee-bc99"), None);
    }
}
