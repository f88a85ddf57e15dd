-- All that some names could mean. $1 schemas, $2 names. A name with no schema means that name in any schema, since the
-- application's search path is not known. Left out are the system's, an extension's, and a view that only shows its namesake.
select wanted.root::int4, c.oid
from unnest($1::text[], $2::text[]) with ordinality wanted(schema, name, root)
join pg_class c on c.relname = wanted.name::name and c.relkind in ('r', 'p', 'v', 'm', 'f')
where case
    when wanted.schema is not null then c.relnamespace = to_regnamespace(quote_ident(wanted.schema))
    when pg_table_is_visible(c.oid) then true
    else c.oid > 16383 and c.relpersistence <> 't'
        and not exists (
            select from pg_depend where classid = 'pg_class'::regclass and objid = c.oid and deptype = 'e' offset 0)
        and not exists (
            select from pg_rewrite r
            join pg_depend d on d.classid = 'pg_rewrite'::regclass and d.objid = r.oid
            join pg_class shown on d.refclassid = 'pg_class'::regclass and shown.oid = d.refobjid
            where c.relkind = 'v' and r.ev_class = c.oid and shown.relname = c.relname and shown.oid <> c.oid)
end
