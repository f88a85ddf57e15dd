-- Every relation that stands behind the given names: the table or view itself, a view's base tables, and
-- partitions or inheritance children. It reads only the catalog, so it never waits for a lock on a table.
-- $1 and $2 are those of roots.sql, and $3 is the publication.
with recursive tree(root, top, oid) as (
    select root, oid, oid from (ROOTS) roots
  union
    select tree.root, tree.top, below.oid
    from tree, lateral (
        select inhrelid from pg_inherits where inhparent = tree.oid
      union all
        select d.refobjid
        from pg_rewrite r
        join pg_depend d on d.classid = 'pg_rewrite'::regclass and d.objid = r.oid
        -- A materialized view changes only when it is refreshed, and that changes its row in pg_class.
        where r.ev_class = tree.oid and r.ev_type = '1' and (select relkind from pg_class where oid = r.ev_class) = 'v'
          and d.refclassid = 'pg_class'::regclass and d.refobjid <> tree.oid
    ) below(oid)
)
select tree.root, tree.top::int8, c.oid::int8,
    -- Whoever pastes advice may have another search path.
    case when place.schema = 'public' and pg_table_is_visible(c.oid) then '' else place.schema || '.' end
        || quote_ident(c.relname) as name,
    place.schema, attributes.names as columns, objects.functions, objects.composites,
    objects.stamp is not null as uses_objects,
    c.relname::text as bare_name, c.relkind::text as kind,
    c.relpersistence = 'p' as logged,
    c.relreplident = 'f' as full_identity,
    identity.columns as identity,
    -- A publication that does not exist yet will be made to send stored columns.
    array(
        select a.attname::text from pg_attribute a
        where current_setting('server_version_num')::int >= 180000
          and a.attrelid = c.oid and a.attgenerated <> '' and not a.attisdropped
          and (a.attgenerated = 'v' or to_jsonb(p) ->> 'pubgencols' = 'n')
    ) as unsent,
    coalesce(p.puballtables and not listed.excepted or not p.puballtables and listed.stamp is not null
        or by_schema.stamp is not null, false) as published,
    listed.filtered, listed.itself as listed,
    -- Changing a catalog row gives it a new xmin, even if it is changed back afterwards.
    concat_ws(';', c.oid, p.oid, p.xmin, listed.stamp, by_schema.stamp) as membership,
    concat_ws(';', c.xmin, identity.stamp,
        attributes.stamp, objects.stamp,
        (select sum(r.xmin::text::int8) from pg_rewrite r where r.ev_class = c.oid),
        (select sum(y.xmin::text::int8) from pg_policy y where y.polrelid = c.oid),
        (select sum(i.xmin::text::int8) from pg_inherits i where i.inhrelid = c.oid)
    ) as definition
from tree
-- OFFSET keeps the planner from working out all that follows for every table in the database.
cross join lateral (select xmin, * from pg_class where oid = tree.oid offset 0) c
cross join lateral (select c.relnamespace::regnamespace::text) place(schema)
cross join lateral (
    select sum(a.xmin::text::int8), coalesce(array_agg(a.attname::text) filter (where c.oid = tree.top), '{}'),
        bool_or(a.atttypid > 16383)
    from pg_attribute a where a.attrelid = c.oid and a.attnum > 0
) attributes(stamp, names, has_user_type)
-- The user's functions, operators and types that its columns, its query and its policies lead to.
cross join lateral (
    with recursive used(class, oid) as (
        select 'pg_class'::regclass::oid, c.oid where attributes.has_user_type
      union
        select 'pg_rewrite'::regclass, oid from pg_rewrite where c.relkind = 'v' and ev_class = c.oid
      union
        select 'pg_policy'::regclass, oid from pg_policy where c.relrowsecurity and polrelid = c.oid
      union
        select next.* from used, lateral (
            select refclassid, refobjid from pg_depend
            where classid = used.class and objid = used.oid and refobjid > 16383
              and refclassid in ('pg_proc'::regclass, 'pg_type'::regclass, 'pg_operator'::regclass)
          union all
            select 'pg_class'::regclass, typrelid from pg_type
            where used.class = 'pg_type'::regclass and oid = used.oid and typrelid <> 0
          union all
            -- Postgres does not record what a body in quotes calls, so any name before a bracket counts.
            select 'pg_proc'::regclass, called.oid
            from pg_proc caller, regexp_matches(caller.prosrc, '([\w$]+)"?\s*\(', 'g') word,
                lateral (select oid from pg_proc where proname in (word[1]::name, lower(word[1])::name) offset 0) called
            where used.class = 'pg_proc'::regclass and caller.oid = used.oid and called.oid > 16383
        ) next
    )
    select sum(case class
            when 'pg_proc'::regclass then (select xmin::text::int8 from pg_proc where oid = used.oid)
            when 'pg_type'::regclass then (select sum(xmin::text::int8) from pg_enum where enumtypid = used.oid)
            when 'pg_class'::regclass then (select sum(xmin::text::int8) from pg_attribute
                where attrelid = used.oid and attnum > 0 and used.oid <> c.oid)
        end),
        coalesce(array_agg(oid::int8) filter (where class = 'pg_proc'::regclass), '{}'),
        coalesce(array_agg(oid::int8) filter (where class = 'pg_class'::regclass and oid <> c.oid), '{}')
    from used
) objects(stamp, functions, composites)
left join pg_publication p on p.pubname = $3::name
cross join lateral (select array(select relid::oid from pg_partition_ancestors(c.oid)) || c.oid) lineage(oids)
cross join lateral (
    select coalesce(array_agg(a.attname::text order by a.attnum), '{}'), min(i.xmin::text)
    from pg_index i
    join pg_attribute a on a.attrelid = c.oid and a.attnum = any((i.indkey::int2[])[0:i.indnkeyatts - 1])
    where i.indrelid = c.oid and i.indisvalid and i.indimmediate
      and case c.relreplident when 'd' then i.indisprimary when 'i' then i.indisreplident end
) identity(columns, stamp)
cross join lateral (
    -- Newer versions add these columns.
    select sum(r.oid::int8 + r.xmin::text::int8),
        coalesce(bool_or(coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') is not null), false),
        coalesce(bool_or((to_jsonb(r) ->> 'prexcept')::bool), false),
        coalesce(bool_or(r.prrelid = c.oid), false) and not coalesce(p.puballtables, false)
    from pg_publication_rel r
    where r.prpubid = p.oid and r.prrelid = any(lineage.oids)
) listed(stamp, filtered, excepted, itself)
cross join lateral (
    select sum(s.oid::int8)
    from pg_publication_namespace s
    where s.pnpubid = p.oid and s.pnnspid in (select relnamespace from pg_class where oid = any(lineage.oids))
) by_schema(stamp)
where c.relkind in ('r', 'p', 'v', 'm', 'f')
order by 1, 3, 2
