//! What can be told of a statement from its text. Every doubt is settled the safe way.

const TRANSACTION_CONTROL: [&str; 7] =
    ["begin", "start", "commit", "end", "rollback", "abort", "prepare"];
const QUERIES: [&str; 5] = ["select", "with", "values", "table", "show"];
const WRITES: [&str; 5] = ["insert", "update", "delete", "merge", "into"];

/// Whether a connection may be inside a transaction after this ran. A prepared statement is only
/// ever one, so the hot path reads no further than its first word.
pub(crate) fn may_open_transaction(sql: &str, prepared: bool) -> bool {
    if !prepared {
        return may_control_transaction(sql);
    }
    match Tokens(sql).find(|token| *token != Token::Semicolon) {
        Some(Token::Word(first)) => is_any(first, &TRANSACTION_CONTROL),
        other => other.is_some(),
    }
}

/// Whether any statement here may begin or end a transaction.
pub(super) fn may_control_transaction(sql: &str) -> bool {
    let mut at_start = true;
    Tokens(sql).any(|token| {
        let is_first = std::mem::replace(&mut at_start, token == Token::Semicolon);
        match token {
            Token::Word(word) => is_first && is_any(word, &TRANSACTION_CONTROL),
            Token::Semicolon => false,
            Token::Doubt => true,
        }
    })
}

/// Whether this is one statement that only reads, as far as its text shows.
pub(super) fn is_lone_query(sql: &str) -> bool {
    let mut words = Vec::new();
    let mut ended = false;
    for token in Tokens(sql) {
        match token {
            Token::Word(word) if !ended => words.push(word),
            Token::Semicolon => ended = !words.is_empty(),
            _ => return false,
        }
    }
    let follows = |before: &[&str], word: &[&str]| {
        words.windows(2).filter(|w| is_any(w[0], before) && is_any(w[1], word)).count()
    };
    let reads = words.first().is_some_and(|first| {
        is_any(first, &QUERIES) || (is_any(first, &["copy"]) && follows(&["to"], &["stdout"]) > 0)
    });
    // FOR UPDATE and FOR NO KEY UPDATE only lock.
    reads
        && words.iter().filter(|word| is_any(word, &WRITES)).count()
            == follows(&["for", "key"], &["update"])
}

fn is_any(word: &str, keywords: &[&str]) -> bool {
    keywords.iter().any(|keyword| word.eq_ignore_ascii_case(keyword))
}

#[derive(Clone, Copy, PartialEq)]
enum Token<'a> {
    Word(&'a str),
    Semicolon,
    /// The rest cannot be read: it is cut short, or depends on `standard_conforming_strings`.
    Doubt,
}

/// The words and semicolons that stand outside comments and quotes.
struct Tokens<'a>(&'a str);

impl<'a> Iterator for Tokens<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        loop {
            let text = self.0;
            let skipped = match text.as_bytes() {
                [] => return None,
                [b';', ..] => {
                    self.0 = &text[1..];
                    return Some(Token::Semicolon);
                }
                [first, ..] if is_word_byte(*first) && !first.is_ascii_digit() => {
                    let length = text.bytes().take_while(|&b| is_word_byte(b) || b == b'$').count();
                    self.0 = &text[length..];
                    return Some(Token::Word(&text[..length]));
                }
                [b'-', b'-', ..] => Some(text.find(['\n', '\r']).unwrap_or(text.len())),
                [b'/', b'*', ..] => comment_length(text.as_bytes()),
                [b'"', ..] => text[1..].find('"').map(|end| end + 2),
                [b'\'', ..] => text[1..]
                    .find('\'')
                    .filter(|&end| text.as_bytes()[end] != b'\\')
                    .map(|end| end + 2),
                [b'$', ..] => dollar_length(text),
                _ => Some(1),
            };
            self.0 = skipped.map_or("", |length| &text[length..]);
            if skipped.is_none() {
                return Some(Token::Doubt);
            }
        }
    }
}

fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || !byte.is_ascii()
}

/// Block comments nest.
fn comment_length(text: &[u8]) -> Option<usize> {
    let (mut depth, mut at) = (1, 2);
    while depth > 0 {
        (depth, at) = match text.get(at..at + 2)? {
            b"/*" => (depth + 1, at + 2),
            b"*/" => (depth - 1, at + 2),
            _ => (depth, at + 1),
        };
    }
    Some(at)
}

/// The length of `$tag$ … $tag$`, or 1 for the sign of a parameter.
fn dollar_length(text: &str) -> Option<usize> {
    let name = text.bytes().skip(1).take_while(|&b| is_word_byte(b)).count();
    if text.as_bytes().get(name + 1) != Some(&b'$') || text.as_bytes()[1].is_ascii_digit() {
        return Some(1);
    }
    let (tag, body) = text.split_at(name + 2);
    body.find(tag).map(|end| end + 2 * tag.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_begin_is_seen_however_it_is_spelled() {
        for sql in [
            "BEGIN",
            " ;;begin work",
            "/* a /* b */ c */StArT transaction",
            "-- x\rbegin",
            "\u{c}begin",
        ] {
            assert!(may_open_transaction(sql, true), "{sql}");
            assert!(may_open_transaction(sql, false), "{sql}");
        }
        for script in [
            "select 1; begin",
            "select ';'; /**/ begin",
            "select $a$ $$ $a$;begin",
            r"select e'\''; begin; --'",
            "select a$$; begin; --$$",
        ] {
            assert!(may_open_transaction(script, false), "{script}");
        }
    }

    #[test]
    fn ordinary_statements_are_not_taken_for_a_begin() {
        for sql in [
            "",
            "select 1;",
            "-- begin\nselect 1",
            "with a as (select 1) table a",
            "select '; begin', \"; begin\", $$; begin$$, $1",
            "update t set started = 1; select é",
        ] {
            assert!(!may_open_transaction(sql, true), "{sql}");
            assert!(!may_open_transaction(sql, false), "{sql}");
        }
    }

    #[test]
    fn only_a_single_read_is_a_lone_query() {
        for sql in [
            "select 1;",
            "(select 'insert')",
            "/* c */ WITH a AS (select 1) select * from a",
            "select * from t for no key update",
            "copy t to stdout",
        ] {
            assert!(is_lone_query(sql), "{sql}");
        }
        for sql in [
            "",
            "select 1; select 2",
            "with a as (delete from t returning 1) table a",
            "select 1 into t",
            "commit",
            "call p()",
            "copy t from stdin",
            "select 'cut sho",
        ] {
            assert!(!is_lone_query(sql), "{sql}");
        }
    }

    #[test]
    fn no_text_makes_the_reader_panic_or_call_a_commit_a_query() {
        let pieces = [
            "'", "\"", "$", "$a$", "\\", "/*", "*/", "--", "\n", ";", "é", "select ", "commit ",
            "1", " ",
        ];
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let sql: String =
                (0..rng.usize(..10)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
            assert!(!(is_lone_query(&sql) && may_control_transaction(&sql)), "{sql}");
        }
    }
}
