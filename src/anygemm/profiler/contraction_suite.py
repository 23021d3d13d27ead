"""These are the contractions of `--suite=einsum`, from quantum chemistry, tensor networks and attention layers.

Each entry holds the subscripts, the sizes for a CPU, and the sizes for a large GPU. Sizes are written as for --sizes.
"""

_CLUSTERS = "54,ijklmn=18", "136,ijklmn=32"  # coupled cluster: i to n are occupied orbitals, the rest virtual
_TRIPLES = "22,ijkm=7", "40,ijkm=12"
_ORBITALS = "48", "112"

CHEMISTRY = (
    ("ikac,kbcj->ijab", *_CLUSTERS),
    ("ikac,jkbc->ijab", *_CLUSTERS),
    ("ijcd,abcd->ijab", *_CLUSTERS),
    ("klij,klab->ijab", *_CLUSTERS),
    ("ijeb,ae->ijab", *_CLUSTERS),
    ("imab,mj->ijab", *_CLUSTERS),
    ("imae,me->ia", *_CLUSTERS),
    ("mnaf,mnef->ae", *_CLUSTERS),
    ("inef,mnfe->mi", *_CLUSTERS),
    ("imef,maef->ia", *_CLUSTERS),
    ("ijae,ekbc->ijkabc", *_TRIPLES),
    ("imab,jkmc->ijkabc", *_TRIPLES),
    ("Pia,Pjb->ijab", "54,ij=18,P=200", "136,ij=32,P=600"),
    ("pqrs,qi->pirs", *_ORBITALS),
    ("prqs,rs->pq", *_ORBITALS),
    ("pqrs,pi,qj,rk,sl->ijkl", "40", "96"),
)
NETWORKS = (
    ("abcde,fbgd->afcge", "32,bdfg=8", "128,bdfg=8"),
    ("abcd,ebd->aec", "64,e=100", "128,e=200"),
    ("awc,csd->asdw", "200,w=5,s=4", "1000,w=5,s=4"),
    ("awsd,wxts->atxd", "300,wx=5,st=4", "1500,wx=5,st=4"),
    ("atxd,atb->bxd", "200,x=5,t=4", "1000,x=5,t=4"),
    ("aibjc,klij->akblc", "2,a=512,b=128,c=16", "2,a=4096,b=256,c=16"),
    ("aib,ji->ajb", "2,a=500000,b=4", "2,a=8000000,b=4"),
    ("abcd,cefg->abgdef", "11", "18"),
    ("abcdefg,hgice->abhdif", "8", "12"),
    ("wab,xbc,ycd,zda->wxyz", "24", "64"),
)
ATTENTION = (
    ("bshd,bthd->bhst", "b=2,h=8,st=384,d=64", "b=8,h=16,st=1024,d=64"),
    ("bhst,bthd->bshd", "b=2,h=8,st=384,d=64", "b=8,h=16,st=1024,d=64"),
    ("bsd,dhk->bhsk", "b=4,s=256,d=512,h=8,k=64", "b=8,s=1024,d=2048,h=16,k=128"),
    ("bhsk,hkd->bsd", "b=4,s=256,d=512,h=8,k=64", "b=8,s=1024,d=2048,h=16,k=128"),
    ("bsghd,btgd->bghst", "b=2,g=2,h=4,st=384,d=64", "b=4,g=4,h=8,st=1024,d=128"),
    ("bhd,bthd->bht", "b=8,h=8,t=2048,d=64", "b=32,h=16,t=2048,d=128"),
    ("bhid,ijd->bhij", "b=4,h=8,ij=200,d=64", "b=16,h=16,ij=512,d=64"),
    ("sic,sjd->ijcd", "s=64,ij=96,cd=16", "s=128,ij=256,cd=32"),
    ("bikc,bjkc->bijc", "b=1,ijk=128,c=64", "b=1,ijk=384,c=128"),
    ("bkic,bkjc->bijc", "b=1,ijk=128,c=64", "b=1,ijk=384,c=128"),
)
